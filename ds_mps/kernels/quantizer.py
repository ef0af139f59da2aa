"""DeepSpeed's quantizer op, which ZeRO++ uses to shrink the weights and gradients that it sends."""

import enum
import functools
import math

import torch
from torch import Tensor

from ds_mps.errors import DsMpsError
from ds_mps.kernels.quantize import dequantize_groups, quantize_groups

# A group's scale takes 4 bytes: 1.6% more at the ideal size, 6% at the smallest.
_IDEAL_GROUP, _SMALLEST_GROUP = 256, 64


class QuantizationType(enum.IntEnum):
    Symmetric = 0
    Asymmetric = 1


Symmetric, Asymmetric = QuantizationType.Symmetric, QuantizationType.Asymmetric


@functools.cache
def weight_groups(length: int) -> int:
    """How many equal groups to cut `length` weights into: those nearest in size to the ideal, by ratio."""
    small = [size for size in range(1, math.isqrt(length) + 1) if length % size == 0]
    sizes = [size for size in [*small, *(length // size for size in small)] if size >= _SMALLEST_GROUP]
    return length // min(sizes, key=lambda size: abs(math.log(size / _IDEAL_GROUP))) if sizes else 1


def quantize(values: Tensor, groups: int, bits: int, kind: QuantizationType) -> tuple[Tensor, Tensor]:
    """Return int8 codes, with the last dimension halved for 4 bits, and the parameters of each group."""
    per_byte = _codes_per_byte(bits)
    _require(values.is_floating_point(), f"it takes floating-point values, not {values.dtype}")
    _require(values.dim() > 0, "it takes a tensor of at least one dimension")
    _require(values.shape[-1] % per_byte == 0, f"4 bits need an even last dimension, not {values.shape[-1]}")
    shape = (*values.shape[:-1], values.shape[-1] // per_byte)
    if not values.numel():
        params = values.new_ones((groups, 1 + kind), dtype=torch.float32)
        return values.new_empty(shape, dtype=torch.int8), params
    rows = values.contiguous().view(groups, _share(values.numel(), groups, "groups"))
    codes, params = quantize_groups(rows, bits, kind == Asymmetric)
    return codes.view(shape), params


def dequantize(
    codes: Tensor,
    params: Tensor,
    groups: int,
    bits: int,
    kind: QuantizationType,
    dtype: torch.dtype = torch.float16,
) -> Tensor:
    _require(codes.dtype == torch.int8, f"codes must be int8, not {codes.dtype}")
    _require(params.dtype == torch.float32, f"scales must be float32, not {params.dtype}")
    _require(params.numel() == groups * (1 + kind), f"{params.numel()} scales do not fit {groups} groups")
    values = codes.new_empty((*codes.shape[:-1], codes.shape[-1] * _codes_per_byte(bits)), dtype=dtype)
    if values.numel():
        rows = values.view(groups, _share(values.numel(), groups, "groups"))
        dequantize_groups(
            rows, codes.contiguous(), params.to(codes.device).contiguous().view(groups, -1), bits
        )
    return values


def dequantize_fp32(codes: Tensor, params: Tensor, groups: int, bits: int, kind: QuantizationType) -> Tensor:
    return dequantize(codes, params, groups, bits, kind, torch.float32)


def swizzle_quant(
    values: Tensor,
    groups: int,
    bits: int,
    kind: QuantizationType,
    pipeline_size: int,
    nodes: int,
    devices_per_node: int,
) -> tuple[Tensor, Tensor]:
    """Quantize, with the ranks' partitions ordered by device and then node, ready for two all-to-alls.

    DeepSpeed asks for a group per row, even where the ranks cannot share the rows evenly, as with GPT-2's
    50257 tokens. The groups are then made smaller, so that none straddles two partitions.
    """
    slice_size = _share(values.numel(), nodes * devices_per_node * pipeline_size, "partitions")
    _require(slice_size % _codes_per_byte(bits) == 0, f"4 bits need even partitions, not of {slice_size}")
    group_size = math.gcd(_share(values.numel(), groups, "groups"), slice_size)
    slices = values.reshape(nodes, devices_per_node, pipeline_size, slice_size)
    ordered = slices.permute(2, 1, 0, 3).flatten()
    return quantize(ordered, values.numel() // group_size if group_size else groups, bits, kind)


def quantized_reduction(
    codes: Tensor,
    params: Tensor,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: QuantizationType,
    devices_per_node: int,
) -> tuple[Tensor, Tensor]:
    """Sum the equal parts that a node's devices sent, and quantize the sum."""
    groups = params.numel() // (1 + kind)
    if groups != in_groups:  # swizzle_quant made the groups smaller
        out_groups = _share(groups, devices_per_node, "devices")
    if devices_per_node == 1 and out_groups == groups:
        return codes, params  # A Mac has one device, and quantizing again would only lose precision.
    values = dequantize_fp32(codes, params, groups, bits, kind)
    total = values.view(devices_per_node, _share(values.numel(), devices_per_node, "devices")).sum(0)
    return quantize(
        total.view(*values.shape[:-1], values.shape[-1] // devices_per_node), out_groups, bits, kind
    )


def _codes_per_byte(bits: int) -> int:
    _require(bits in (4, 8), f"it has 8 and 4 bits, not {bits}")
    return 8 // bits


def _share(total: int, parts: int, what: str) -> int:
    _require(parts > 0 and total % parts == 0, f"{total} elements do not divide into {parts} {what}")
    return total // parts


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise DsMpsError(f"The quantizer cannot do this: {problem}.")
