"""DeepSpeed's FusedLion op.

A weight whose blended momentum is exactly zero only decays, as in the paper. DeepSpeed's CUDA kernel adds
`lr` to it, which makes the unused rows of an embedding drift.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_mps.kernels.kernel import MetalKernel, sample_values
from ds_mps.kernels.layout import Row, contiguous_rows, store, within_thread_limit
from ds_mps.kernels.shader import Shader


class LionOptions(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    weight_decay: float


class Lion(MetalKernel):
    SOURCE = Path(__file__).with_suffix(".metal")

    def launch(self, shader: Shader, row: Row, options: LionOptions) -> None:
        param, grad, exp_avg = row
        shader.launch(
            "lion_step",
            param.numel(),
            param=param,
            grad=grad,
            exp_avg=exp_avg,
            lr=options.lr,
            decay_factor=1 - options.lr * options.weight_decay,
            update_weight=1 - options.beta1,
            momentum_weight=1 - options.beta2,
        )

    def reference(self, row: Row, options: LionOptions) -> None:
        param, grad, exp_avg = (tensor.float() for tensor in row)
        direction = exp_avg.lerp(grad, 1 - options.beta1).sign_()
        param.mul_(1 - options.lr * options.weight_decay).sub_(direction, alpha=options.lr)
        exp_avg.lerp_(grad, 1 - options.beta2)
        store((row[0], row[2]), (param, exp_avg))

    def samples(self, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
        param, grad, exp_avg = (sample_values(67, dtype, seed) for seed in range(3))
        grad[0] = exp_avg[0] = 0
        yield (param, grad, exp_avg), LionOptions(0.25, 0.5, 0.875, 0.5)


lion = Lion()


@torch.no_grad()
def multi_tensor_lion(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    step: int,
    weight_decay: float,
) -> None:
    grads, params, exp_avgs = tensor_lists
    options = LionOptions(float(lr), beta1, beta2, weight_decay)
    with contiguous_rows(list(zip(params, grads, exp_avgs, strict=True))) as rows:
        for row in within_thread_limit(rows):
            lion(row, options)
