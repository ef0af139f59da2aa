"""DeepSpeed's FusedLamb op. As on CUDA, the bias correction scales the step and not the two moments."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_mps.kernels.kernel import MetalKernel, sample_values
from ds_mps.kernels.layout import Row, contiguous_rows, store
from ds_mps.kernels.shader import Shader, Sized


class LambOptions(NamedTuple):
    step_size: float
    beta1: float
    beta2: float
    eps_inside: float
    eps_outside: float
    weight_decay: float
    grad_scale: float
    min_ratio: float
    max_ratio: float


class Lamb(MetalKernel):
    """Updates one row and returns its trust ratio."""

    SOURCE = Path(__file__).with_suffix(".metal")

    def launch(self, shader: Shader, row: Row, options: LambOptions) -> Tensor:
        param, grad, exp_avg, exp_avg_sq = row
        update = param.new_empty(param.shape, dtype=torch.float32)
        ratio = update.new_empty(1)
        shader.launch(
            "lamb_moments",
            param.numel(),
            param=param,
            grad=grad,
            exp_avg=exp_avg,
            exp_avg_sq=exp_avg_sq,
            update=update,
            grad_scale=options.grad_scale,
            weight1=1 - options.beta1,
            weight2=1 - options.beta2,
            eps_inside=options.eps_inside,
            eps_outside=options.eps_outside,
            weight_decay=options.weight_decay,
        )
        shader.launch(
            "lamb_apply",
            param.numel(),
            param=param,
            update=update,
            param_norm=Sized(torch.linalg.vector_norm(param.float()), 1),
            update_norm=Sized(torch.linalg.vector_norm(update), 1),
            trust_ratio=Sized(ratio, 1),
            min_ratio=options.min_ratio,
            max_ratio=options.max_ratio,
            step_size=options.step_size,
        )
        return ratio

    def reference(self, row: Row, options: LambOptions) -> Tensor:
        param, grad, exp_avg, exp_avg_sq = (tensor.float() for tensor in row)
        grad = grad / options.grad_scale
        exp_avg.lerp_(grad, 1 - options.beta1)
        exp_avg_sq.lerp_(grad * grad, 1 - options.beta2)
        update = exp_avg / exp_avg_sq.add(options.eps_inside).sqrt_().add_(options.eps_outside)
        update.add_(param, alpha=options.weight_decay)
        param_norm, update_norm = torch.linalg.vector_norm(param), torch.linalg.vector_norm(update)
        ratio = (param_norm / update_norm).clamp_(max=options.max_ratio).clamp_(min=options.min_ratio)
        ratio.masked_fill_((param_norm == 0) | (update_norm == 0), 1)
        param.sub_(update.mul_(ratio), alpha=options.step_size)
        store((row[0], *row[2:]), (param, exp_avg, exp_avg_sq))
        return ratio.view(1)

    def samples(self, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
        param, *rest = (sample_values(67, dtype, seed) for seed in range(3))
        rest.append(sample_values(67, dtype, 3, low=0.25))
        options = LambOptions(0.25, 0.5, 0.75, 0.25, 0.125, 0.5, 2.0, min_ratio=0.01, max_ratio=10.0)
        yield (param, *rest), options
        yield (param, *rest), options._replace(max_ratio=0.5)
        yield (param, *rest), options._replace(min_ratio=3.0)
        yield (param * 0, *rest), options


lamb_step = Lamb()


@torch.no_grad()
def lamb(
    param: Tensor,
    param_copy: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    max_coeff: float,
    min_coeff: float,
    eps: float,
    grad_scale: float,
    step: int,
    eps_outside_sqrt: int,
    bias_correction: int,
    weight_decay: float,
) -> Tensor:
    """Update `param`, and `param_copy` unless that is empty. Returns the trust ratio."""
    step_size = float(lr) * (math.sqrt(1 - beta2**step) / (1 - beta1**step) if bias_correction else 1)
    inside, outside = (0.0, eps) if eps_outside_sqrt else (eps, 0.0)
    options = LambOptions(
        step_size, beta1, beta2, inside, outside, weight_decay, float(grad_scale), min_coeff, max_coeff
    )
    if param.dtype == torch.float32:
        grad = grad.float()  # Mixed precision gives 16-bit gradients for float32 master weights.
    with contiguous_rows([(param, grad, exp_avg, exp_avg_sq)]) as rows:
        ratio = lamb_step(rows[0], options) if rows else param.new_ones(1, dtype=torch.float32)
    if param_copy.numel():
        param_copy.copy_(param.view(param_copy.shape))
    return ratio
