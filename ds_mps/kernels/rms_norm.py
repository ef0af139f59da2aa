"""`x / sqrt(mean(x²) + eps) * scale` over the last dimension, in fp32 whatever the dtype of `x`.

Tensors are contiguous, and `scale` is fp32.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_mps.kernels.kernel import MetalKernel, sample_values
from ds_mps.kernels.shader import SIMD_WIDTH, Shader, Sized

_BLOCK = 64  # rows


def _launch_by_rows(shader: Shader, kernel: str, x: Tensor, **arguments: Any) -> None:
    width = x.shape[-1]
    threads = x.numel() // width * SIMD_WIDTH
    shader.launch(
        kernel, threads, threads_per_threadgroup=SIMD_WIDTH, x=Sized(x, x.numel()), width=width, **arguments
    )


def _whole(**tensors: Tensor) -> dict[str, Sized]:
    return {name: Sized(tensor, tensor.numel()) for name, tensor in tensors.items()}


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _sample(rows: int, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, float]:
    x = sample_values(rows * width, dtype, 0).view(rows, width)
    return x, sample_values(width, torch.float32, 1), 0.01


class RmsNorm(MetalKernel):
    """Returns the result and, if asked, a copy of `x`, which costs less here than by itself."""

    SOURCE = Path(__file__).with_suffix(".metal")
    FLOPS_PER_ELEMENT = 5

    def launch(self, shader: Shader, x: Tensor, scale: Tensor, eps: float, copies: bool) -> Any:
        result = torch.empty_like(x)
        copy = torch.empty_like(x) if copies else x.new_empty(1)
        tensors = _whole(result=result, copy=copy, scale=scale)
        _launch_by_rows(shader, "rms_normalize", x, eps=eps, copies=copies, **tensors)
        return result, copy if copies else None

    def reference(self, x: Tensor, scale: Tensor, eps: float, copies: bool) -> Any:
        wide = x.float()
        return (wide * _inverse_rms(wide, eps) * scale).to(x.dtype), x.clone() if copies else None

    def samples(self, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
        yield *_sample(3, 531, dtype), True
        yield *_sample(5, 7, dtype), False


class RmsNormBackward(MetalKernel):
    """Returns the gradient of `x` and, if asked, that of `scale`."""

    SOURCE = RmsNorm.SOURCE
    FLOPS_PER_ELEMENT = 10

    def launch(
        self, shader: Shader, grad: Tensor, x: Tensor, scale: Tensor, eps: float, wants_scale: bool
    ) -> Any:
        width = x.shape[-1]
        rows = x.numel() // width
        grad_x, inverses = torch.empty_like(x), scale.new_empty(rows)
        both = _whole(grad=grad, inverses=inverses)
        _launch_by_rows(
            shader, "rms_input_gradient", x, eps=eps, **both, **_whole(grad_x=grad_x, scale=scale)
        )
        if not wants_scale:
            return grad_x, None
        blocks = scale.new_empty(math.ceil(rows / _BLOCK), width)
        by_column: dict[str, Any] = {**both, **_whole(x=x), "sums": blocks, "width": width}
        shader.launch("rms_scale_gradient", blocks.numel(), rows=rows, block=_BLOCK, **by_column)
        return grad_x, blocks.sum(0)

    def reference(self, grad: Tensor, x: Tensor, scale: Tensor, eps: float, wants_scale: bool) -> Any:
        wide, grad = x.float(), grad.float()
        inverse = _inverse_rms(wide, eps)
        unit, scaled = wide * inverse, grad * scale
        grad_x = inverse * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
        return grad_x.to(x.dtype), (grad * unit).reshape(-1, len(scale)).sum(0) if wants_scale else None

    def samples(self, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
        for rows, width, wants_scale in [(3, 531, False), (_BLOCK + 3, 37, True)]:
            # Small, so that the order of a column's sum stays well within the check's tolerance.
            grad = sample_values(rows * width, dtype, 2, low=-0.25, high=0.25).view(rows, width)
            yield grad, *_sample(rows, width, dtype), wants_scale


rms_norm, rms_norm_backward = RmsNorm(), RmsNormBackward()
