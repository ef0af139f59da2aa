"""The shapes of a model's weights, from the headers of the safetensors files in its folder."""

import json
import math
import re
import struct
from pathlib import Path

from ds_mps.errors import ConfigError

_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})\.safetensors")
_LONGEST_HEADER = 10**8  # The format's own limit.


def in_folder(folder: Path) -> list[Path]:
    """The files that hold the model once. A folder may have it both whole and in shards."""
    # On disks that are not its own, macOS keeps each file's attributes in a "._" file of the same name.
    files = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    if folder / "model.safetensors" in files:
        return [folder / "model.safetensors"]
    shards: dict[tuple[str, int], list[Path]] = {}
    for path in files:
        if match := _SHARD.fullmatch(path.name):
            shards.setdefault((match[1], int(match[3])), []).append(path)
    for (_, total), found in shards.items():
        if len(found) >= total:
            return found
    for (_, total), found in shards.items():
        raise ConfigError(
            f"{folder} has {len(found)} of the model's {total} shards, so its size is unknown. "
            "Download the others, or its config.json."
        )
    return files


def shapes_in(files: list[Path]) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    integers = 0
    for path in files:
        for name, (dtype, shape) in _header(path).items():
            shapes[name] = shape
            integers += math.prod(shape) if dtype.startswith(("U", "I32")) else 0
    folder, total = files[0].parent, sum(map(math.prod, shapes.values()))
    if not total:
        raise ConfigError(f"The safetensors files in {folder} hold no weights. Give the model's folder.")
    if all("lora_" in name for name in shapes):
        raise ConfigError(f"{folder} holds a LoRA adapter, not a model. Name its base model, with --lora.")
    if integers > total / 10:
        raise ConfigError(
            f"The weights in {folder} are packed into integers, which hides their number. Name the model "
            "that they were quantized from, with --quantize nf4."
        )
    return shapes


def _header(path: Path) -> dict[str, tuple[str, list[int]]]:
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(length, _LONGEST_HEADER)))
        header.pop("__metadata__", None)
        return {name: (str(each["dtype"]), list(map(int, each["shape"]))) for name, each in header.items()}
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
    except (ValueError, struct.error, KeyError, TypeError, AttributeError):
        raise ConfigError(f"{path} is not a whole safetensors file. Download it again.") from None
