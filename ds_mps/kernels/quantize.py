"""Group-wise quantization to 8 or 4 bits, in DeepSpeed's format.

A value is `code * scale + offset`. `params` has a row for each group: the scale and, if asymmetric, the
offset. A group that holds an infinity or a NaN gets an infinite scale and comes back as NaN, so that the
loss scaler still sees an overflow after the gradients have crossed the wire.
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_mps.kernels.kernel import MetalKernel, sample_values
from ds_mps.kernels.shader import Shader, Sized

_LANES = 32  # as in quantize.metal
_FORMATS = list(itertools.product((8, 4), (False, True)))


class Quantize(MetalKernel):
    """Takes contiguous values with a row for each group, and returns flat int8 codes and `params`."""

    SOURCE = Path(__file__).with_name("quantize.metal")

    def launch(self, shader: Shader, values: Tensor, bits: int, asymmetric: bool) -> tuple[Tensor, Tensor]:
        groups, group_size = values.shape
        params = values.new_empty((groups, 1 + asymmetric), dtype=torch.float32)
        codes = values.new_empty(values.numel() * bits // 8, dtype=torch.int8)
        source = Sized(values, groups * group_size)
        ranges = Sized(params.new_empty(2 * _LANES * groups), 2 * _LANES * groups)
        factors = Sized(params.new_empty(2 * groups), 2 * groups)
        shader.launch("lane_ranges", _LANES * groups, values=source, ranges=ranges, group_size=group_size)
        shader.launch(
            "group_params",
            groups,
            ranges=ranges,
            factors=factors,
            params=Sized(params, groups * (1 + asymmetric)),
            levels=2 ** (bits - 1),
            asymmetric=asymmetric,
        )
        shader.launch(
            "pack_codes",
            codes.numel(),
            values=source,
            factors=factors,
            codes=codes,
            group_size=group_size,
            bits=bits,
        )
        return codes, params

    def reference(self, values: Tensor, bits: int, asymmetric: bool) -> tuple[Tensor, Tensor]:
        levels = 2 ** (bits - 1)
        values = values.float()
        overflowed = ~values.isfinite().all(1, keepdim=True)
        low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        radius = high / 2 - low / 2 if asymmetric else torch.maximum(high, -low)
        offset = high / 2 + low / 2 if asymmetric else torch.zeros_like(high)
        radius.masked_fill_(overflowed, math.inf).masked_fill_(radius == 0, levels)
        offset.masked_fill_(overflowed, 0)
        codes = ((values - offset) * (torch.full_like(radius, levels) / radius)).round_().flatten()
        codes = codes.masked_fill_(codes.isnan(), 0).clamp_(-levels, levels - 1)
        if bits == 4:
            codes = codes[0::2] * 16 + codes[1::2].remainder(16)
        scale = radius / levels
        return codes.to(torch.int8), torch.cat([scale, offset], 1) if asymmetric else scale

    def samples(self, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
        values = sample_values(6 * 45, dtype, seed=0, low=-2).view(6, 45)
        values[1], values[2, 40], values[3, 7] = 0, -math.inf, math.nan
        values[4].abs_()
        for bits, asymmetric in _FORMATS:
            yield values, bits, asymmetric


class Dequantize(MetalKernel):
    """Fills contiguous `values`, which has a row for each group."""

    SOURCE = Path(__file__).with_name("dequantize.metal")

    def launch(self, shader: Shader, values: Tensor, codes: Tensor, params: Tensor, bits: int) -> None:
        groups, group_size = values.shape
        asymmetric = params.shape[1] == 2
        shader.launch(
            "unpack_codes",
            values.numel(),
            values=values,
            codes=Sized(codes, values.numel() * bits // 8),
            params=Sized(params, groups * (1 + asymmetric)),
            group_size=group_size,
            bits=bits,
            asymmetric=asymmetric,
        )

    def reference(self, values: Tensor, codes: Tensor, params: Tensor, bits: int) -> None:
        codes = codes.flatten().float()
        if bits == 4:
            codes = torch.stack([(codes / 16).floor(), (codes + 8).remainder(16) - 8], 1)
        result = codes.view(values.shape) * params[:, :1]
        values.copy_(result + params[:, 1:] if params.shape[1] == 2 else result)

    def samples(self, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
        for bits, asymmetric in _FORMATS:
            codes = sample_values(6 * 45 * bits // 8, torch.int8, seed=0, low=-128, high=127)
            params = sample_values(6 * (1 + asymmetric), torch.float32, seed=1).view(6, -1)
            yield sample_values(6 * 45, dtype, seed=2).view(6, 45), codes, params, bits


quantize_groups = Quantize()
dequantize_groups = Dequantize()
