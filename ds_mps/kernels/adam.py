"""DeepSpeed's FusedAdam op, on torch's fused kernels."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

_STEP_BLOCK = 1024
# torch always corrects the bias, by 1 - beta**step. At this step that is 1 for any float32 beta below 1.
_NO_BIAS_CORRECTION = 2**40


@functools.lru_cache(maxsize=16)
def _step_tensors(first: int, device: torch.device) -> Sequence[Tensor]:
    """torch wants the step as a device tensor. Making a block of them at once saves a launch per step."""
    return torch.arange(first, first + _STEP_BLOCK).float().to(device).unbind()


@torch.no_grad()
def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    adam_w_mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    grads, params, exp_avgs, exp_avg_sqs = ([t.contiguous() for t in tensors] for tensors in tensor_lists)
    block, index = divmod(int(step) if bias_correction else _NO_BIAS_CORRECTION, _STEP_BLOCK)
    steps = [_step_tensors(block * _STEP_BLOCK, params[0].device)[index]] * len(params)
    fused = torch._fused_adamw_ if adam_w_mode else torch._fused_adam_
    fused(
        params, grads, exp_avgs, exp_avg_sqs, [], steps,
        lr=lr, beta1=beta1, beta2=beta2, weight_decay=weight_decay, eps=eps, amsgrad=False, maximize=False,
    )  # fmt: skip
    for originals, updated in zip(tensor_lists[1:], (params, exp_avgs, exp_avg_sqs), strict=True):
        for original, new in zip(originals, updated, strict=True):
            if new is not original:
                original.copy_(new)
