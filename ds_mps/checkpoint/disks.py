"""The ranks that save together, the disks they see, and copying files between those disks."""

import json
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ds_mps.checkpoint.manifest import CheckpointError, Disk
from ds_mps.comm import activity
from ds_mps.host.local_ranks import local_rank_count

CHUNK_BYTES = 32 * 2**20
_TAG = 0x7EFF_FFFF  # far from the tags of any receive that the script has pending
_OPERATION = "checkpointing"  # for the watchdog, which does not see CPU tensors by itself


class Team:
    """All ranks of the job, or this process alone."""

    def __init__(self, *, alone: bool = False) -> None:
        self.size = dist.get_world_size() if dist.is_initialized() and not alone else 1
        self.rank = dist.get_rank() if self.size > 1 else 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, carried as JSON. Returns only once all ranks have called."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        lengths = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(self.size)]
        with activity.waiting(_OPERATION):
            dist.all_gather(lengths, torch.tensor([len(text)], device="cpu"))
        own = torch.frombuffer(bytearray(text.ljust(max(map(int, lengths)))), dtype=torch.uint8)
        texts = [torch.empty_like(own) for _ in range(self.size)]
        with activity.waiting(_OPERATION):
            dist.all_gather(texts, own)
        return [json.loads(text.numpy().tobytes()) for text in texts]

    def barrier(self) -> None:
        self.gather(None)


def on_one_mac() -> bool:
    return Team().size <= local_rank_count()


def share(
    team: Team, folder: Path, leader: int, files: list[str], wanted: Callable[[str], bool]
) -> list[Disk]:
    """Copy each `wanted` file to the disks that lack it, and return what each disk then holds.

    `leader` is the rank that acts for this rank's disk, and only its `files` count, in their order.
    """
    sizes = {name: (folder / name).stat().st_size for name in files} if leader == team.rank else {}
    reports = team.gather({"host": socket.gethostname(), "leader": leader, "sizes": sizes})
    leaders = sorted({report["leader"] for report in reports})
    held = {rank: set(reports[rank]["sizes"]) for rank in leaders}
    for source in leaders:
        for name, size in reports[source]["sizes"].items():
            for target in (rank for rank in leaders if wanted(name) and name not in held[rank]):
                held[target].add(name)
                if team.rank == source:
                    _send(folder / name, size, target)
                elif team.rank == target:
                    _receive(_inside(folder, name), size, source)
    return [
        Disk(
            reports[leader]["host"],
            [rank for rank, report in enumerate(reports) if report["leader"] == leader],
            sorted(held[leader]),
        )
        for leader in leaders
    ]


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise CheckpointError(f"Another rank offered the file {name!r}, which lies outside the checkpoint.")
    return folder / name


def _send(path: Path, size: int, target: int) -> None:
    with path.open("rb") as file:
        for start in range(0, size, CHUNK_BYTES):
            chunk = bytearray(min(CHUNK_BYTES, size - start))
            if file.readinto(chunk) != len(chunk):
                raise CheckpointError(f"{path} shrank while it was being copied. Is another job saving here?")
            with activity.waiting(_OPERATION):
                dist.send(torch.frombuffer(chunk, dtype=torch.uint8), target, tag=_TAG)


def _receive(path: Path, size: int, source: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("wb") as file:
        for start in range(0, size, CHUNK_BYTES):
            chunk = bytearray(min(CHUNK_BYTES, size - start))
            with activity.waiting(_OPERATION):
                dist.recv(torch.frombuffer(chunk, dtype=torch.uint8), source, tag=_TAG)
            file.write(chunk)
    draft.replace(path)
