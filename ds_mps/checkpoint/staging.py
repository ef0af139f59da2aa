"""One save on one disk: a hidden folder that is filled, marked complete, and then moved into place."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from ds_mps.checkpoint import manifest
from ds_mps.checkpoint.companions import COMPANIONS

PREFIX = ".ds_mps-save-"
LATEST = "latest"
_LEADER = "keeper"  # The file keeps this name, so that saves interrupted under any release are found.
_SECONDS_TO_LOCK = 600


def files_in(folder: Path) -> list[str]:
    """Without `._NAME`, where macOS keeps NAME's attributes on exFAT and SMB. It moves those by itself."""
    return sorted(
        (Path(parent) / name).relative_to(folder).as_posix()
        for parent, folders, names in os.walk(folder)
        for name in names
        if not (name.startswith("._") and (name[2:] in names or name[2:] in folders))
    )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    else:
        # On macOS fsync stops at the drive's cache. This empties all of it, so once for a folder will do.
        if hasattr(fcntl, "F_FULLFSYNC") and path.is_dir():
            with contextlib.suppress(OSError):  # Not every file system has it.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


class Staging:
    def __init__(self, destination: Path, save: str) -> None:
        self.destination, self.save = destination, save
        self._root = destination / f"{PREFIX}{save}"
        self.folder = self._root / "files"

    @classmethod
    def left_in(cls, destination: Path) -> list["Staging"]:
        return [
            cls(destination, path.name.removeprefix(PREFIX))
            for path in sorted(destination.glob(f"{PREFIX}*"))
        ]

    def create(self) -> bool:
        """True for exactly one of the ranks that see this disk."""
        self.destination.mkdir(parents=True, exist_ok=True)
        try:
            self._root.mkdir()
        except FileExistsError:
            return False
        self.folder.mkdir()
        return True

    def record_leader(self, rank: int) -> None:
        """The leader is the one rank that acts for this disk. Call this with the lock held."""
        (self._root / _LEADER).write_text(str(rank))

    def leader(self) -> int:
        return int((self._root / _LEADER).read_text())

    @contextlib.contextmanager
    def lock(self, *, wait: bool) -> Iterator[bool]:
        """Whether the save is ours to handle. A live job holds the lock; a killed one has dropped it."""
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context((self._root / "lock").open("a"))
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                ours = self._root.exists()
            except (BlockingIOError, FileNotFoundError):
                ours = False
            except OSError:  # Without locks, a live save cannot be told from an abandoned one.
                ours = wait
            yield ours

    def flush(self) -> None:
        for name in files_in(self.folder):
            _sync(self.folder / name)
        _sync(self.folder)

    def mark_complete(self) -> None:
        """Record that every disk has all of its files. From here on, the save is finished, never undone."""
        with contextlib.suppress(FileNotFoundError):  # Another process has just finished it.
            (self._root / "complete").touch()
            _sync(self._root)

    @property
    def is_complete(self) -> bool:
        return (self._root / "complete").exists()

    def move_into_place(self) -> None:
        """Safe to run again after a kill at any point.

        The old files all go before the first new one comes, so no reader sees a mixture of two saves.
        """
        names = sorted(files_in(self.folder), key=lambda name: Path(name).name == LATEST)
        for name in [*self._superseded(names), *names]:
            if Path(name).name != LATEST:
                (self.destination / name).unlink(missing_ok=True)
        for parent, _, _ in os.walk(self.folder):
            (self.destination / Path(parent).relative_to(self.folder)).mkdir(exist_ok=True)
        for name in names:
            shutil.move(self.folder / name, self.destination / name)
        for folder in {(self.destination / name).parent for name in names}:
            _sync(folder)
        self.discard()

    def _superseded(self, names: list[str]) -> Iterator[str]:
        """The files of earlier saves under the same tags, such as shards copied here from another Mac."""
        for path in map(Path, names):  # For saves that have no manifest, such as Accelerate's.
            yield from (str(path.with_name(name)) for name in COMPANIONS.get(path.name, ()))
        for tag in (Path(name).parent for name in names if Path(name).name == manifest.NAME):
            with contextlib.suppress(manifest.CheckpointError):
                if old := manifest.read(self.destination / tag):
                    listed = {name for part in old.parts for name in part.files}
                    yield from (
                        str(tag / name) for name in files_in(self.destination / tag) if name in listed
                    )

    def discard_if_abandoned(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            # A folder that names no leader may be seconds old, and its maker about to take the lock.
            has_leader = (self._root / _LEADER).exists()
            if has_leader or time.time() - self._root.stat().st_mtime > _SECONDS_TO_LOCK:
                with self.lock(wait=False) as ours:
                    if ours and not self.is_complete:
                        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
