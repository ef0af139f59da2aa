"""Turns an optimizer's tensors, laid out in any way, into the contiguous pieces that kernels need."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from ds_mps.errors import DsMpsError
from ds_mps.kernels import shader

Row = Sequence[Tensor]  # a parameter, its gradient, then its states


@contextmanager
def contiguous_rows(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Give the rows that are not empty in contiguous form, and afterwards write back what was copied."""
    copies: list[tuple[Tensor, Tensor]] = []
    yield [_contiguous(row, copies) for row in map(_checked, rows) if row[0].numel()]
    for original, copy in copies:
        original.copy_(copy)


def within_thread_limit(rows: Sequence[Row]) -> Iterator[Row]:
    """Cut contiguous rows that are too long for a 32-bit index, as ZeRO's flat groups can be."""
    for row in rows:
        if row[0].numel() <= shader.MAX_THREADS:
            yield row
        else:
            yield from zip(*(tensor.view(-1).split(shader.MAX_THREADS) for tensor in row), strict=True)


def store(tensors: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Round results computed in `tensor.float()` back into the tensors, where that made a copy."""
    for tensor, result in zip(tensors, results, strict=True):
        if result is not tensor:
            tensor.copy_(result)


def _checked(row: Row) -> Row:
    param = row[0]
    for tensor in row[1:]:
        if (tensor.shape, tensor.dtype, tensor.device) != (param.shape, param.dtype, param.device):
            found = "; ".join(f"{tuple(t.shape)} {t.dtype} on {t.device}" for t in row)
            raise DsMpsError(
                f"A parameter, its gradient and its optimizer state must match, but are: {found}. If the "
                "model was moved, cast or resized after the optimizer's first step, make a new optimizer."
            )
    return row


def _contiguous(row: Row, copies: list[tuple[Tensor, Tensor]]) -> Row:
    if all(tensor.is_contiguous() for tensor in row):
        return row
    # Element order is free, so follow the parameter's: transposed and channels-last rows then need no copy.
    order = sorted(range(row[0].dim()), key=row[0].stride, reverse=True)
    views = [tensor.permute(order) for tensor in row]
    packed = [view.contiguous() for view in views]
    for position, (view, tensor) in enumerate(zip(views, packed, strict=True)):
        if position != 1 and not view.is_contiguous():  # The gradient is only read.
            copies.append((view, tensor))
    return packed
