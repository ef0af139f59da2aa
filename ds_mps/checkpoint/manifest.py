"""The one file that ds_mps adds to a DeepSpeed checkpoint: which save it was, and who holds which files."""

import json
from pathlib import Path
from typing import NamedTuple

from ds_mps.errors import DsMpsError

NAME = "ds_mps.json"
VERSION = 1


class CheckpointError(DsMpsError):
    """A checkpoint that cannot be saved or resumed."""


class Disk(NamedTuple):
    """What one disk holds."""

    host: str
    ranks: list[int]
    files: list[str]


class Manifest(NamedTuple):
    save: str
    parts: list[Disk]

    def write(self, folder: Path) -> None:
        parts = [part._asdict() for part in self.parts]
        (folder / NAME).write_text(
            json.dumps({"version": VERSION, "save": self.save, "disks": parts}, indent=1)
        )


def read(folder: Path) -> Manifest | None:
    """None for a checkpoint that was saved without ds_mps."""
    path = folder / NAME
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        if content["version"] == VERSION:
            return Manifest(content["save"], [Disk(**part) for part in content["disks"]])
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{path} is damaged ({error!r}). Copy it from another Mac, or delete it on all of them."
        ) from None
    raise CheckpointError(f"{path} has version {content['version']}, from a newer ds-mps. Upgrade ds-mps.")
