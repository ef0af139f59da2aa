"""The forms that an attention mask takes here. All have four dimensions, and their dtype tells them apart.

- torch's own: boolean, or floating-point to be added to the scores.
- Bits, in uint8: a boolean mask with eight keys to a byte.
- Ranges, in int32: for each query, the first key that it sees and the one after its last.

Bits and ranges are outlines: small, and our own, so that no script can change them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_mps import settings
from ds_mps.device import element_limit
from ds_mps.kernels.attention_mask import mask_bias, pack_mask
from ds_mps.kernels.kernel import MetalKernel
from ds_mps.ops.attention.layouts import Band


def compact(mask: Tensor) -> Tensor:
    """A view in four dimensions, of size 1 wherever the mask was only expanded."""
    mask = in_four_dimensions(mask)
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def in_four_dimensions(mask: Tensor) -> Tensor:
    return mask[(None,) * (4 - mask.dim())]


def part_of(mask: Tensor, *index: slice) -> Tensor:
    """Indexes only the dimensions that do not broadcast."""
    return mask[tuple(part if mask.shape[dim] > 1 else slice(None) for dim, part in enumerate(index))]


def joined(tensor: Tensor, spans: Sequence[slice], dim: int) -> Tensor:
    parts = [tensor.narrow(dim, span.start, span.stop - span.start) for span in spans]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def has_values(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta


def outline_of(mask: Tensor, keys: int, tile_bytes: int) -> Tensor:
    """Which keys can matter to each query."""
    with torch.inference_mode(False), torch.no_grad():  # A later call that trains may keep the result.
        if mask.dtype == torch.int32:
            return mask.clone()
        mask = compact(mask)
        if mask.dtype == torch.bool and has_values(mask) and _is_ready_to_pack(mask, keys):
            return _packed(mask, keys)
        rows = max(1, tile_bytes // (mask.shape[:2].numel() * keys * mask.itemsize))
        parts = mask.split(rows, -2)
        # A Mac computes on no view of a mask with 2**31 elements, so the parts are copies.
        bits = [_packed(part if len(parts) == 1 else part.clone(), keys) for part in parts]
        return bits[0] if len(bits) == 1 else torch.cat(bits, -2)


def _is_ready_to_pack(mask: Tensor, keys: int) -> bool:
    """Whether it can be read where it lies, which needs no memory and so no parts."""
    fits = mask.untyped_storage().nbytes() <= element_limit.MAX_ELEMENTS
    return fits and mask.shape[-1] == keys and mask.is_contiguous() and settings.METAL.get()


def _packed(part: Tensor, keys: int) -> Tensor:
    if part.is_floating_point():
        # The lowest number hides a key as minus infinity does, unless the whole row is that low.
        lowest = torch.finfo(part.dtype).min
        part = ~(part <= lowest) | (part.amax(-1, keepdim=True) <= lowest / 2)
    bits = part.new_empty(*part.shape[:-1], math.ceil(keys / 8), dtype=torch.uint8)
    _run(pack_mask, bits, part.expand(-1, -1, -1, keys).contiguous())
    return bits


def bias_of(mask: Tensor, sequences: slice, heads: slice, band: Band, dtype: torch.dtype) -> Tensor:
    """What to add to a band's scores, from any form but a boolean one. It is contiguous."""
    part = part_of(mask, sequences, heads, band.rows)
    if mask.dtype == torch.int32:
        keys = [torch.arange(x.start, x.stop, dtype=torch.int32, device=mask.device) for x in band.spans]
        key = keys[0] if len(keys) == 1 else torch.cat(keys)
        hidden = (key < part[..., :1]).logical_or_(key >= part[..., 1:])
        return hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
    if mask.dtype == torch.uint8:
        spans = [slice(span.start // 8, math.ceil(span.stop / 8)) for span in band.spans]
        bias = part.new_empty(*part.shape[:-1], band.width, dtype=dtype)
        _run(mask_bias, bias, joined(part, spans, -1).contiguous())
        return bias
    if mask.shape[-1] == 1:
        return part.to(dtype).expand(-1, -1, -1, band.width).contiguous()
    # A Mac computes on no view of a mask with 2**31 elements, but it can copy one.
    copies = [part[..., span].clone(memory_format=torch.contiguous_format) for span in band.spans]
    return (copies[0] if len(copies) == 1 else torch.cat(copies, -1)).to(dtype)


def _run(kernel: MetalKernel, output: Tensor, *args: Any) -> None:
    (kernel if has_values(output) else kernel.reference)(output, *args)
