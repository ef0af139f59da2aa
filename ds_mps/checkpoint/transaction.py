"""A save that takes effect on all disks or on none. Every rank of the team makes the same calls."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ds_mps.checkpoint import disks
from ds_mps.checkpoint.manifest import Disk
from ds_mps.checkpoint.staging import Staging, files_in
from ds_mps.log import notice_once


class Transaction:
    """Write into `folder`, then `share`, then `commit`. Until then, nothing at the destination changes."""

    def __init__(self, team: disks.Team, destination: Path) -> None:
        self._team = team
        # The time makes names sort by age. The script may have seeded `random`, so the rest is os.urandom.
        self.save = team.gather(f"{time.time_ns():x}-{os.urandom(4).hex()}")[0]
        self._staging = Staging(destination, self.save)
        self.folder = self._staging.folder
        self.is_leader = self._staging.create()
        self._leader = team.rank

    def _find_leader(self) -> None:
        # Host names cannot tell who shares a disk: two Macs may mount one, and two ranks may use two.
        if self.is_leader:
            self._staging.record_leader(self._team.rank)
        self._team.barrier()
        self._leader = self._staging.leader()

    def share(
        self,
        wanted: Callable[[str], bool],
        folder: Path | None = None,
        files: Callable[[Path], list[str]] = files_in,
    ) -> list[Disk]:
        """Once all ranks have written, copy the `wanted` of `files(folder)` to the disks that lack them."""
        folder = folder or self.folder
        self._team.barrier()
        return disks.share(self._team, folder, self._leader, files(folder) if self.is_leader else [], wanted)

    def commit(self) -> None:
        self._team.barrier()
        for step in (self._staging.flush, self._staging.mark_complete, self._staging.move_into_place):
            if self.is_leader:
                step()
            self._team.barrier()

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.is_leader:
                stack.enter_context(self._staging.lock(wait=True))
            self._find_leader()
            try:
                yield
            finally:
                # With others in the team, one of them may have marked this save complete already.
                if self._team.size == 1 and not self._staging.is_complete:
                    self._staging.discard()


@contextlib.contextmanager
def saving(team: disks.Team, destination: Path) -> Iterator[Transaction]:
    """Commits when the block ends without an error."""
    recover(team, destination)
    for earlier in Staging.left_in(destination):
        earlier.discard_if_abandoned()
    transaction = Transaction(team, destination)
    with transaction.under_way():
        yield transaction
        transaction.commit()


def recover(team: disks.Team, destination: Path) -> None:
    """Finish any save that was killed after every disk had its files."""
    found = Staging.left_in(destination)
    marked = [staging.save for staging in found if staging.is_complete]
    complete = set().union(*team.gather(marked))
    if not complete:
        return
    unfinished = [staging for staging in found if staging.save in complete]
    for staging in unfinished:
        if staging.save not in marked:
            staging.mark_complete()
    finished = False
    team.barrier()  # Finishing removes a disk's `complete` mark, which the others may need.
    for staging in unfinished:
        with staging.lock(wait=True) as ours:
            if ours:
                staging.move_into_place()
                finished = True
    if any(team.gather(finished)):
        notice_once(f"Finished an interrupted save in {destination}. It had all its files.")
