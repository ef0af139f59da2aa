"""The norm of a long tensor, as the norm of its rows' norms.

Before torch 2.15 a Mac computes each result of a norm on one GPU core, which takes seconds for a billion
elements. The CPU has its own reason: it adds up a whole float32 tensor in a few running sums, which lose
digits as they grow.
"""

from typing import Any

import torch

from ds_mps.device import dispatcher

ROW = 2**14
# Shorter tensors are done sooner than a second kernel starts. The row norms of 2**31 elements are as many.
LONGEST_WHOLE = 2**17
# Bounds the float32 copy that torch may make of 16-bit input.
_SLAB = 2**10 * ROW


def suits_rows(tensor: torch.Tensor, order: Any) -> bool:
    is_long = tensor.numel() > LONGEST_WHOLE and tensor.is_contiguous()
    return is_long and tensor.is_floating_point() and isinstance(order, int | float) and order > 0


def norm_by_rows(tensor: torch.Tensor, order: float) -> torch.Tensor:
    """In float32 or wider, so that a 16-bit result is rounded only once."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    flat = tensor.view(-1)
    body, tail = flat.tensor_split([len(flat) // ROW * ROW])
    parts = [slab.view(-1, ROW) for slab in (body.split(_SLAB) if dtype != tensor.dtype else [body])]
    if len(tail):
        parts.append(tail.view(1, -1))
    rows = [torch.linalg.vector_norm(part, order, dim=1, dtype=dtype) for part in parts]
    return torch.linalg.vector_norm(torch.cat(rows), order)


def spread_over_cores() -> None:
    """`Tensor.norm` ends in the last two operators, and `clip_grad_norm_` in the first."""
    dispatcher.override("linalg_vector_norm", _vector_norm)
    dispatcher.override("norm.ScalarOpt_dim", _norm)
    dispatcher.override("norm.ScalarOpt_dim_dtype", _norm)


def _whole_norm(
    tensor: torch.Tensor, order: Any, dim: list[int] | None, keepdim: bool, dtype: torch.dtype | None
) -> torch.Tensor | None:
    """None for a call that is left to torch, the invalid ones among them."""
    if not suits_rows(tensor, order) or dtype not in (None, tensor.dtype, torch.float32):
        return None
    if dim and sorted(each + tensor.dim() * (each < 0) for each in dim) != list(range(tensor.dim())):
        return None
    norm = norm_by_rows(tensor, order).to(dtype or tensor.dtype)
    return norm.view([1] * tensor.dim()) if keepdim else norm


def _vector_norm(torchs: dispatcher.Kernel) -> dispatcher.Kernel:
    def vector_norm(
        keys: Any, tensor: Any, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> torch.Tensor:
        norm = _whole_norm(tensor, order, dim, keepdim, dtype)
        return torchs(keys, tensor, order, dim, keepdim, dtype=dtype) if norm is None else norm

    return vector_norm


def _norm(torchs: dispatcher.Kernel) -> dispatcher.Kernel:
    def norm(
        keys: Any, tensor: Any, order: Any, dim: Any, keepdim: bool = False, **dtype: Any
    ) -> torch.Tensor:
        norm = _whole_norm(tensor, 2 if order is None else order, dim, keepdim, dtype.get("dtype"))
        return torchs(keys, tensor, order, dim, keepdim, **dtype) if norm is None else norm

    return norm
