"""A process group's queue. Collectives run in the order of their calls, one at a time.

Blocking calls run on the caller's thread and asynchronous ones on the group's worker. Only the caller's
thread ever touches the device: two threads doing so crash a Mac.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ds_mps.comm import activity
from ds_mps.comm.call import Call
from ds_mps.comm.handle import Handle
from ds_mps.comm.point_to_point import Transfer
from ds_mps.comm.wire import DisagreementError, Wire, never_free
from ds_mps.errors import CollectiveError

# Past this many open sends and receives, the oldest are checked for having been abandoned.
_OPEN_TRANSFERS = 64


class QueuedCall:
    """An asynchronous call."""

    def __init__(self, channel: "Channel", call: Call, afterwards: Callable[[], object] | None) -> None:
        self.channel, self.call, self.afterwards = channel, call, afterwards
        self.name = call.name
        self.done = threading.Event()
        self.error: BaseException | None = None

    def finish(self, seconds: float | None) -> bool:
        if not self.done.wait(seconds):
            return False
        self.channel.write_back_finished()
        if self.error:
            raise self.error
        return True


class Channel:
    def __init__(self, backend: Any, me: int, global_ranks: list[int]) -> None:
        self.backend, self.me, self.ranks = backend, me, len(global_ranks)
        self.recorded: list[Handle] | None = None  # Set while a coalescing manager is open.
        with torch.inference_mode(False):  # Buffers made in inference mode could not be written outside it.
            self.wire = Wire(backend, me, global_ranks)
        self._lock = threading.RLock()
        self._jobs: deque[tuple[QueuedCall, Handle]] = deque()
        self._transfers: list[tuple[Transfer, Handle]] = []
        self._queue: queue.SimpleQueue[QueuedCall | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._broken: str | None = None

    def run_now(self, call: Call) -> None:
        with self._lock, torch._C._InferenceMode(True):
            if self._jobs or self._transfers:
                self.drain()
            if self.ranks == 1:
                call.run_alone()
                return
            call.view_from_host()  # What stays on the device is copied chunk by chunk.
            if call.aliased:
                call.copy_to_host(call.aliased)
            started = time.perf_counter()  # After the synchronise, which waits for the GPU and not for peers.
            self._communicate(call)
        activity.totals.seconds_blocked += time.perf_counter() - started

    def submit(
        self, call: Call, results: list[torch.Tensor], afterwards: Callable[[], object] | None
    ) -> Handle:
        with self._lock, torch.inference_mode():
            self._sweep()
            to_copy = call.view_from_host() + call.aliased
            if any(call.depends_on(job.call, to_copy) for job, _ in self._jobs):
                self.drain()
                call.view_from_host()  # Writing back was device work, which views must wait for.
            call.copy_to_host(to_copy)
            job = QueuedCall(self, call, afterwards)
            handle = self._record(Handle(job, results))
            self._jobs.append((job, handle))
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, name="ds_mps-collectives", daemon=True)
                self._worker.start()
            self._queue.put(job)
            return handle

    def transfer(self, tensor: torch.Tensor, receiving: bool, peer: int | None, tag: int) -> Handle:
        with self._lock:
            self.write_back_finished()
            self._sweep_transfers(keep_open=_OPEN_TRANSFERS)
            transfer = Transfer(self.backend, tensor, receiving, peer, tag)
            handle = self._record(Handle(transfer, [tensor]))
            self._transfers.append((transfer, handle))
            return handle

    def _record(self, handle: Handle) -> Handle:
        if self.recorded is not None:
            self.recorded.append(handle)
        return handle

    def _communicate(self, call: Call) -> None:
        if self._broken:
            raise CollectiveError(
                f"Cannot run {call.name}: this process group broke earlier ({self._broken}). "
                "Destroy it and start a new one, or restart the job."
            )
        activity.totals.collectives += 1
        activity.tell(call.name, True)
        try:
            call.run(self.wire)
        except DisagreementError:
            raise
        except BaseException as error:
            # Messages may be half sent, and the next collective would read them as its own.
            self._broken = f"{call.name}: {error!r}"
            never_free(error.__traceback__)
            if not isinstance(error, RuntimeError):
                raise
            raise CollectiveError(
                f"{call.name} failed: {error}\nAnother rank may have stopped, or may never have made this "
                "call. Look for the first error among the other ranks."
            ) from error
        finally:
            activity.tell(call.name, False)

    def _work(self) -> None:
        with torch.inference_mode():
            while job := self._queue.get():
                try:
                    self._communicate(job.call)
                    if job.afterwards:
                        job.afterwards()
                except BaseException as error:
                    job.error = error
                done = job.done
                del job  # The caller's thread must be the one that frees the tensors.
                done.set()

    def write_back_finished(self) -> None:
        """In order, since a later call may write the same tensor."""
        with self._lock:
            while self._jobs and self._jobs[0][0].done.is_set():
                job, handle = self._jobs.popleft()
                try:
                    if job.error is None:
                        job.call.write_back()
                except Exception as error:
                    job.error = error
                handle.settle(job.error)

    def _sweep_transfers(self, keep_open: int) -> None:
        self._transfers = [entry for entry in self._transfers if not entry[1].settled]
        overdue = len(self._transfers) - keep_open
        for index, (transfer, handle) in enumerate(self._transfers):
            if index < overdue or transfer.watched:
                handle.poll()

    def _sweep(self) -> None:
        self.write_back_finished()
        self._sweep_transfers(keep_open=0)

    def drain(self, seconds: float | None = None) -> bool:
        """Finish every queued collective. gloo's timeout bounds each one."""
        with self._lock:
            started = time.perf_counter()
            drained = not self._jobs or self._jobs[-1][0].done.wait(seconds)
            activity.totals.seconds_blocked += time.perf_counter() - started
            self._sweep()
            return drained

    def release(self, storage: torch.UntypedStorage) -> None:
        """Finish whatever still uses `storage`, whose memory is about to go."""
        with self._lock:
            for job, handle in list(self._jobs):
                if any(
                    region.tensor.untyped_storage() is storage for region in job.call.reads + job.call.writes
                ):
                    handle.poll(None)
            for transfer, handle in self._transfers:
                if transfer.region.tensor.untyped_storage() is storage:
                    handle.poll(None)

    def close(self, seconds: float | None, send_seconds: float) -> None:
        with self._lock:
            transfers, self._transfers = self._transfers, []
            drained = self.drain(seconds)
            deadline = time.monotonic() + send_seconds
            for transfer, handle in transfers:
                if not transfer.receiving:
                    handle.poll(max(0, deadline - time.monotonic()))
                if not handle.settled:
                    never_free(transfer)
            self._queue.put(None)
            if self._worker and drained:
                self._worker.join()
