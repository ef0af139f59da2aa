"""The low-latency path: a small blocking call, compiled once into a few copies of raw bytes.

At this size the time goes to Python, so a repeated call skips planning and makes no tensors. It fills the
same frames as the general path, and the two can meet. Every input is copied before any output is written,
so aliasing needs no thought.
"""

from ctypes import memmove

import torch

from ds_mps.comm.call import Call
from ds_mps.comm.region import Part
from ds_mps.comm.wire import INLINE_BYTES, Wire
from ds_mps.transfer.layout import HOST, empty

# The address of a buffer of ours, and an offset and a length in the call's tensor, in bytes.
_Copy = tuple[int, int, int]


def fits(call: Call) -> bool:
    ((plan, dtype, _),) = call.messages
    sends, receives, reduced = plan.first
    largest = max(part[2] for part in (*sends, *(receives or ()), reduced) if part)
    has_factor = plan.reduction is not None and plan.reduction.factor is not None
    return 0 < largest * dtype.itemsize <= INLINE_BYTES and not (
        plan.later or plan.size is None or has_factor
    )


class Shortcut:
    """For a call that `fits` and has one input and one output, which may be the same tensor."""

    def __init__(self, call: Call, wire: Wire, me: int) -> None:
        ((plan, dtype, self._fields),) = call.messages
        sends, receives, reduced = plan.first
        self.name = call.name
        self._reduction = plan.reduction if reduced else None
        with torch.inference_mode(False):
            self._own = empty(INLINE_BYTES // dtype.itemsize, dtype=dtype, device=HOST)

        def copies(parts: dict[int, Part | None], frames: dict) -> list[_Copy]:
            addresses = {me: self._own.data_ptr()} | {peer: frame.address for peer, frame in frames.items()}
            return [
                (addresses[rank], part[1] * dtype.itemsize, part[2] * dtype.itemsize)
                for rank, part in parts.items()
                if part
            ]

        self._copies_in = copies(dict(enumerate(sends)), wire.outbox)
        self._copies_out = copies(dict(enumerate(receives)) if receives else {me: reduced}, wire.inbox)
        if reduced:
            self._result = self._own[: reduced[2]]
            self._values = [frame.payload(dtype, reduced[2]) for _, frame in sorted(wire.inbox.items())]
            self._values.insert(me, self._result)
        self._source = self._target = 0

    def aim_at(self, source: int, target: int) -> None:
        """Give the host addresses of this call's input and output."""
        self._source, self._target = source, target

    def run(self, wire: Wire) -> None:
        source, target = self._source, self._target
        for buffer, offset, length in self._copies_in:
            memmove(buffer, source + offset, length)
        wire.agree(self._fields)
        if self._reduction:
            self._reduction(self._values, self._result)
        for buffer, offset, length in self._copies_out:
            memmove(target + offset, buffer, length)
