"""The softmax of a tile of attention scores, and its gradient, with the scale, the cap and the mask in it."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_mps.kernels.kernel import MetalKernel, sample_values
from ds_mps.kernels.shader import SIMD_WIDTH, Shader, Sized

# A wide row gets more threads, so that the rows which the GPU works on at once fit in its cache.
_SCORES_PER_SIMD_GROUP, _MOST_SIMD_GROUPS = 1024, 8


class Logits(NamedTuple):
    """How scores of shape (sequences, heads, rows, keys) become the softmax's input, in this order."""

    scale: float
    softcap: float = 0.0  # 0 for none
    bias: Tensor | None = None  # In the scores' dtype. It may broadcast, but not over the keys.
    diagonal: int | None = None  # Row i sees the keys up to i + diagonal.
    sinks: Tensor | None = None  # For each head, in fp32, one more logit whose weight is thrown away.


class Softmax(NamedTuple):
    weights: Tensor
    grad_scores: Tensor | None = None
    grad_sinks: Tensor | None = None  # for each row


def differentiable(scores: Tensor, logits: Logits, grads: Tensor | None, grad_scale: float) -> Softmax:
    """`grads` are those of the weights. The result has those of the scaled scores, times `grad_scale`."""
    width, values, slope = scores.shape[-1], scores.float() * logits.scale, None
    if logits.softcap:
        bounded = (values / logits.softcap).tanh()
        values, slope = bounded * logits.softcap, 1 - bounded.square()
    if logits.bias is not None:
        values.add_(logits.bias)
    if logits.diagonal is not None:
        future = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(logits.diagonal + 1)
        values.masked_fill_(future, -torch.inf)
    if logits.sinks is not None:
        values = torch.cat([values, logits.sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    blind = values.detach().amax(-1, keepdim=True) == -torch.inf
    values = values.masked_fill_(blind, 0).softmax(-1)
    values = values.masked_fill(blind, 0)
    weights = values[..., :width]
    if grads is None:
        return Softmax(weights.to(scores.dtype))
    mean = (weights * grads).sum(-1, keepdim=True)
    grad_scores = (grads - mean).mul_(grad_scale).mul_(weights)
    grad_scores = grad_scores if slope is None else grad_scores * slope
    grad_sinks = None if logits.sinks is None else -(values[..., width:] * mean).squeeze(-1)
    return Softmax(weights.to(scores.dtype), grad_scores.to(scores.dtype), grad_sinks)


class TileSoftmax(MetalKernel):
    """`differentiable`, with its results written over `scores` and `grads`. Takes contiguous tensors."""

    SOURCE = Path(__file__).with_suffix(".metal")
    DTYPES = (torch.float32, torch.bfloat16)
    FLOPS_PER_ELEMENT = 40
    UPDATED_IN_PLACE = ("tile", "grad_tile")

    def launch(
        self, shader: Shader, scores: Tensor, logits: Logits, grads: Tensor | None, grad_scale: float
    ) -> Softmax:
        sequences, heads, height, width = scores.shape
        lanes = SIMD_WIDTH * min(math.ceil(width / _SCORES_PER_SIMD_GROUP), _MOST_SIMD_GROUPS)
        bias, sinks = logits.bias, logits.sinks
        has_grad_sinks = grads is not None and sinks is not None
        grad_sinks = (
            scores.new_empty(sequences, heads, height, dtype=torch.float32) if has_grad_sinks else None
        )
        unused, unused_float = scores.new_empty(1), scores.new_empty(1, dtype=torch.float32)
        by_sequence, by_head, by_row = (
            0 if bias is None or bias.shape[dim] == 1 else bias.stride(dim) for dim in range(3)
        )
        shader.launch(
            "softmax",
            sequences * heads * height * lanes,
            threads_per_threadgroup=lanes,
            tile=_whole(scores, unused),
            grad_tile=_whole(grads, unused),
            grad_sinks=_whole(grad_sinks, unused_float),
            bias=_whole(bias, unused),
            sinks=Sized(unused_float, 1) if sinks is None else Sized(sinks, heads),
            scale=logits.scale,
            softcap=logits.softcap,
            grad_scale=grad_scale,
            backward=int(grads is not None),
            has_bias=int(bias is not None),
            has_sinks=int(sinks is not None),
            by_row=by_row,
            by_head=by_head,
            by_sequence=by_sequence,
            diagonal=width if logits.diagonal is None else logits.diagonal,
            heads=heads,
            height=height,
            width=width,
            lanes=lanes,
        )
        return Softmax(scores, grads, grad_sinks)

    def reference(self, scores: Tensor, logits: Logits, grads: Tensor | None, grad_scale: float) -> Softmax:
        result = differentiable(scores, logits, grads, grad_scale)
        if grads is not None and result.grad_scores is not None:
            grads.copy_(result.grad_scores)
        return Softmax(scores.copy_(result.weights), grads, result.grad_sinks)

    def samples(self, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
        def values(seed: int, *shape: int) -> Tensor:
            return sample_values(torch.Size(shape).numel(), dtype, seed, -4, 4).view(shape)

        for height, width in [(5, 3), (5, 331), (1, _SCORES_PER_SIMD_GROUP * (_MOST_SIMD_GROUPS - 1) + 7)]:
            bias, shape = values(0, 2, 1, height, width), (2, 3, height, width)
            bias[bias < -1] = bias[0, 0, -1] = -torch.inf
            for logits in (
                Logits(0.7, diagonal=1),
                Logits(0.7, bias=bias),
                Logits(30.0, 2.0, values(1, 1, 3, 1, width), sinks=values(2, 3).float()),
            ):
                yield values(3, *shape), logits, None, 1.0
                yield values(3, *shape), logits, values(4, *shape) / 4, 0.7


def _whole(tensor: Tensor | None, otherwise: Tensor) -> Sized:
    """Metal needs a buffer even for what the kernel will not touch."""
    tensor = otherwise if tensor is None else tensor
    return Sized(tensor, tensor.numel())


tile_softmax = TileSoftmax()
