"""The low-latency path: a blocking call that is made again is replayed from a list of copies and messages.

Up to a few megabytes, much of a collective's time goes to Python and torch's dispatcher. A replay skips
both, and planning too. Its messages are the general path's, so the two can meet.
"""

import functools
from ctypes import memmove
from typing import Any, Protocol

import torch

from ds_mps.comm.activity import totals
from ds_mps.comm.algorithms import Plan
from ds_mps.comm.call import Call
from ds_mps.comm.region import Part
from ds_mps.comm.wire import CHUNK_BYTES, INLINE_BYTES, PAYLOAD_TAG, Wire
from ds_mps.transfer.layout import HOST, empty

_LARGEST_BYTES = 4 * 2**20
_KEPT = 64
OPERATORS = ("allreduce_", "_allgather_base_", "_reduce_scatter_base_")


def key(name: str, source: torch.Tensor, target: torch.Tensor, op: int) -> tuple[Any, ...]:
    """All that the plan depends on."""
    return name, op, source.dtype, target.dtype, source.numel(), target.numel()


class Shortcuts:
    """One group's. They share a buffer for what arrives to be reduced, since only one runs at a time."""

    def __init__(self, wire: Wire, me: int) -> None:
        self._wire, self._me = wire, me
        self.known: dict[tuple[Any, ...], Shortcut] = {}

    @functools.cached_property
    def _scratch(self) -> torch.Tensor:
        return empty(_LARGEST_BYTES, dtype=torch.uint8, device=HOST)

    def remember(self, call: Call) -> None:
        """After a call of one of `OPERATORS`."""
        ((plan, dtype, _),) = call.messages
        source, target = plan.reads[0].tensor, plan.writes[0].tensor
        name = key(call.name, source, target, plan.reduction.code if plan.reduction else -1)
        if name in self.known or plan.later or not 0 < max(source.nbytes, target.nbytes) <= _LARGEST_BYTES:
            return
        if dtype.is_complex or (plan.reduction and plan.reduction.factor is not None):
            return
        if len(self.known) >= _KEPT:
            self.known.clear()
        with torch.inference_mode(False):  # Their buffers are written in either mode.
            if (part := min(source.nbytes, target.nbytes)) <= INLINE_BYTES:
                self.known[name] = _InFrames(call, plan, self._wire, self._me)
            elif part * len(self._wire.inbox) <= _LARGEST_BYTES:
                self.known[name] = _InChunks(call, plan, self._wire, self._me, self._scratch.view(dtype))


# The host's view of a tensor's storage, and the element at which the tensor starts.
Place = tuple[torch.UntypedStorage, int]


class Shortcut(Protocol):
    name: str

    def accepts(self, source: torch.Tensor, target: torch.Tensor) -> bool: ...

    def run(self, wire: Wire, source: Place, target: Place) -> None: ...


class _InFrames:
    """Every input is copied before any output is written, so the two may overlap in any way."""

    def __init__(self, call: Call, plan: Plan, wire: Wire, me: int) -> None:
        _, dtype, self._fields = call.messages[0]
        self.name, self._reduction, self._itemsize = call.name, plan.reduction, dtype.itemsize
        sends, receives, reduced = plan.first
        self._own = empty(INLINE_BYTES // dtype.itemsize, dtype=dtype, device=HOST)

        def copies(parts: dict[int, Part | None], frames: dict[int, Any]) -> list[tuple[int, int, int]]:
            addresses = {me: self._own.data_ptr()} | {peer: frame.address for peer, frame in frames.items()}
            size = dtype.itemsize
            return [(addresses[rank], part[1] * size, part[2] * size) for rank, part in parts.items() if part]

        self._copies_in = copies(dict(enumerate(sends)), wire.outbox)
        self._copies_out = copies(dict(enumerate(receives)) if receives else {me: reduced}, wire.inbox)
        if reduced:
            self._result = self._own[: reduced[2]]
            self._values = [frame.payload(dtype, reduced[2]) for _, frame in sorted(wire.inbox.items())]
            self._values.insert(me, self._result)

    def accepts(self, source: torch.Tensor, target: torch.Tensor) -> bool:
        return True

    def run(self, wire: Wire, source: Place, target: Place) -> None:
        start = source[0].data_ptr() + source[1] * self._itemsize
        for buffer, offset, length in self._copies_in:
            memmove(buffer, start + offset, length)
        wire.agree(self._fields)
        if self._reduction:
            self._reduction(self._values, self._result)
        start = target[0].data_ptr() + target[1] * self._itemsize
        for buffer, offset, length in self._copies_out:
            memmove(start + offset, buffer, length)


class _InChunks:
    """All chunks are posted at once, which their small number allows."""

    def __init__(self, call: Call, plan: Plan, wire: Wire, me: int, scratch: torch.Tensor) -> None:
        _, self._dtype, self._fields = call.messages[0]
        self.name, self._reduction, self._me = call.name, plan.reduction, me
        self._in_place = plan.reads == plan.writes
        sends, receives, _ = plan.first
        self._sends = [part[1] for part in sends if part]
        self._receives = [part[1] for part in receives or () if part]
        self._size = min(plan.reads[0].size, plan.writes[0].size)
        chunk = CHUNK_BYTES // self._dtype.itemsize
        landings = dict(zip(wire.inbox, scratch.split(self._size), strict=False))
        self._chunks = [
            (start, size, {peer: landing[start : start + size] for peer, landing in landings.items()})
            for start in range(0, self._size, chunk)
            for size in [min(chunk, self._size - start)]
        ]

    def accepts(self, source: torch.Tensor, target: torch.Tensor) -> bool:
        return self._in_place or source.untyped_storage() is not target.untyped_storage()

    def _window(self, place: Place, start: int, size: int) -> torch.Tensor:
        return empty(0, dtype=self._dtype, device=HOST).set_(place[0], place[1] + start, (size,), (1,))

    def run(self, wire: Wire, source: Place, target: Place) -> None:
        wire.agree(self._fields)
        backend, reduction, me, rounds = wire.backend, self._reduction, self._me, []
        for start, size, landings in self._chunks:
            works = []
            for peer, landing in landings.items():
                buffer = landing if reduction else self._window(target, self._receives[peer] + start, size)
                works.append(backend.recv([buffer], peer, PAYLOAD_TAG))
            for peer in landings:
                sent = self._window(source, self._sends[peer] + start, size)
                works.append(backend.send([sent], peer, PAYLOAD_TAG))
            rounds.append((works, sent))
        itemsize = self._dtype.itemsize
        totals.bytes_sent += self._size * itemsize * len(wire.outbox)
        if not reduction:  # An all-gather's own share, while the sockets work.
            to = target[0].data_ptr() + (target[1] + self._receives[me]) * itemsize
            memmove(to, source[0].data_ptr() + source[1] * itemsize, self._size * itemsize)
        for (start, size, landings), (works, sent) in zip(self._chunks, rounds, strict=True):
            mine = out = sent
            if reduction and not self._in_place:
                mine, out = (
                    self._window(source, self._sends[me] + start, size),
                    self._window(target, start, size),
                )
            for work in works:
                work.wait()
            if reduction:
                reduction([landings.get(rank, mine) for rank in range(len(self._sends))], out)
