"""DeepSpeed's FusedAdam op, on torch's fused mps kernels."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_mps.kernels.kernel import CheckedKernel, sample_values
from ds_mps.kernels.layout import Row, contiguous_rows, store, within_thread_limit

_STEP_BLOCK = 256
# torch always corrects the bias, by 1 - beta**step. At this step that is 1 for any float32 beta below 1.
_NO_BIAS_CORRECTION = 2**40


class AdamOptions(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    step: int
    decoupled: bool


@functools.lru_cache(maxsize=2)
def _step_tensors(block: int) -> Sequence[Tensor]:
    """torch wants the step as a device tensor. Making a block of them at once saves a launch per step."""
    steps = torch.arange(block * _STEP_BLOCK, (block + 1) * _STEP_BLOCK, device="cpu")
    return steps.float().to("mps").unbind()


class Adam(CheckedKernel):
    # Not fp16: torch's Metal kernel rounds the second moment before it divides by it. For a gradient under
    # 0.005 that leaves only eps, and the step is thousands of times too long.
    DTYPES = (torch.float32, torch.bfloat16)

    def fast(self, dtype: torch.dtype, *args: Any) -> None:
        rows, options = args
        params, grads, exp_avgs, exp_avg_sqs = zip(*rows, strict=True)
        block, index = divmod(options.step, _STEP_BLOCK)
        fused = torch._fused_adamw_ if options.decoupled else torch._fused_adam_
        fused(
            params,
            grads,
            exp_avgs,
            exp_avg_sqs,
            [],
            [_step_tensors(block)[index]] * len(rows),
            lr=options.lr,
            beta1=options.beta1,
            beta2=options.beta2,
            weight_decay=options.weight_decay,
            eps=options.eps,
            amsgrad=False,
            maximize=False,
        )

    def reference(self, rows: Sequence[Row], options: AdamOptions) -> None:
        lr, beta1, beta2, eps, weight_decay, step, decoupled = options
        for row in rows:
            param, grad, exp_avg, exp_avg_sq = (tensor.float() for tensor in row)
            if decoupled:
                param.mul_(1 - lr * weight_decay)
            else:
                grad = grad.add(param, alpha=weight_decay)
            exp_avg.lerp_(grad, 1 - beta1)
            exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            denominator = exp_avg_sq.div(1 - beta2**step).sqrt_().add_(eps)
            param.addcdiv_(exp_avg, denominator, value=-lr / (1 - beta1**step))
            store((row[0], *row[2:]), (param, exp_avg, exp_avg_sq))

    def samples(self, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
        row = [*(sample_values(67, dtype, seed) for seed in range(3)), sample_values(67, dtype, 3, low=0.25)]
        yield [row], AdamOptions(0.25, 0.75, 0.875, 0.125, 0.5, step=3, decoupled=True)
        yield [row], AdamOptions(0.25, 0.75, 0.875, 0.125, 0.5, step=_NO_BIAS_CORRECTION, decoupled=False)


adam = Adam()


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
    grads, params, exp_avgs, exp_avg_sqs = tensor_lists
    step = int(step) if bias_correction else _NO_BIAS_CORRECTION
    options = AdamOptions(float(lr), beta1, beta2, eps, weight_decay, step, bool(adam_w_mode))
    with contiguous_rows(list(zip(params, grads, exp_avgs, exp_avg_sqs, strict=True))) as rows:
        # A call takes one device and one dtype.
        batches: dict[Any, list[Row]] = {}
        for row in within_thread_limit(rows):
            batches.setdefault((row[0].device, row[0].dtype), []).append(row)
        for batch in batches.values():
            adam(batch, options)
