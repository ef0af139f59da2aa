"""Before any weight changes: do all ranks find the same save, and is each file as it was written?"""

import json
import socket
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ds_mps import settings
from ds_mps.checkpoint import digests, durable, earlier, local_saves, manifest, second_release
from ds_mps.checkpoint.errors import CheckpointError
from ds_mps.checkpoint.layout import (
    MANIFEST,
    FileLayout,
    is_from_one_writer,
    may_be_edited,
    random_state_rank,
    shard_rank,
)
from ds_mps.checkpoint.manifest import Content, Manifest
from ds_mps.checkpoint.team import Team
from ds_mps.log import warn_once

_ANYWAY = f"If that is on purpose, set {settings.VERIFY_CHECKPOINTS.name}=0 to load it as it is."

# Trainer and Accelerate check DeepSpeed's files with their own, and the engine need not read them again.
# This holds the digests that the last check worked out.
_known_digests: dict[object, str] = {}


class Reader(NamedTuple):
    """What one load takes from a checkpoint."""

    layout: FileLayout
    reads: Callable[[str], bool]
    # For a checkpoint without digests: words that differ between unlike ones, or None if the folder holds
    # none. It raises CheckpointError if a file that every checkpoint has is missing.
    describe: Callable[[Path], str | None]
    every_shard: bool = False
    # Whether the library goes on without this deleted file of the checkpoint in this folder.
    is_optional: Callable[[str, Path], bool] = lambda name, folder: False
    random_state: tuple[str, ...] = ()  # the names of the files for it, with {rank} to fill in
    parent: Path | None = None  # a folder above, whose save may have written this one


class _DamagedError(CheckpointError):
    """Unlike other refusals, a search goes back past it."""


def require(team: Team, folder: Path, reader: Reader) -> Path | None:
    """Where to read the checkpoint in `folder`, or None if no save into it was ever finished.

    Raises on every member if there is one that must not be loaded.
    """
    verify, saved, found, problem = settings.VERIFY_CHECKPOINTS.get(), None, None, None
    try:
        local_saves.wait_for_own_save(team, folder)
        second_release.convert(folder)
        choices = earlier.choices(folder, reader.parent)
    except (OSError, CheckpointError) as error:
        problem = f"{team.who} cannot recover from an interrupted save into {folder}: {error}"
    if problem := next(filter(None, team.gather(problem)), None):
        raise CheckpointError(problem)
    place = choices[_agree(team, folder, list(choices))]
    try:
        saved = manifest.read(place) if verify else manifest.read_if_sound(place)
        if not (saved and saved.contents and verify):
            found = reader.describe(place)
        if saved and verify:
            found = f"save {saved.save}"
        elif found:
            found = f"{found}, with no {MANIFEST}" if verify else "a checkpoint"
    except (CheckpointError, OSError) as error:
        problem = f"{team.who} cannot load {place}: {error}"
    views = team.gather({"host": socket.gethostname(), "found": found, "problem": problem})
    for view in views:
        if view["problem"]:
            raise _DamagedError(view["problem"])
    if len({view["found"] for view in views}) > 1:
        each = "; ".join(
            f"rank {rank} on {v['host']} finds {v['found'] or 'none'}" for rank, v in enumerate(views)
        )
        raise _DamagedError(
            f"The ranks would resume from different checkpoints in {folder} (see its {MANIFEST}): {each}. "
            f"Name one that every Mac has from the same save, or copy it to the Macs that lack it. {_ANYWAY}"
        )
    _check_files(team, place, saved if verify else None, reader)
    if found and place != folder:
        warn_once(
            f"The last save into {folder} was not finished on every rank, so this loads the one before it, "
            f"from {place}. The files that you see in {folder} are left as they are, and are not loaded."
        )
    return place if found else None


def _agree(team: Team, folder: Path, names: list[str]) -> str:
    """The best of this disk's saves that every disk has, or else its best."""
    if not team.is_on_one_mac:
        local_saves.offer(team, folder, names)
        if not team.is_whole:
            return local_saves.choose(team, folder, names)
    everyones = team.gather(names)
    return next((name for name in everyones[0] if all(name in each for each in everyones)), names[0])


def first_whole(team: Team, parent: Path, names: Iterable[str], reader: Reader) -> tuple[str, Path] | None:
    """Its name, and where to read it. `names` are the same on all members, newest first."""
    damaged: dict[str, _DamagedError] = {}
    for name in names:
        try:
            place = require(team, parent / name, reader)
        except _DamagedError as error:
            damaged[name] = error
            continue
        if place:
            for each, problem in damaged.items():
                if each:  # An empty `latest` names the run's folder itself.
                    earlier.mark_damaged(parent / each)
                warn_once(
                    f"Loading {parent / name}, the newest save that is whole everywhere. {problem} "
                    f"{parent / each} will be kept until you delete it."
                )
            return name, place
    if damaged:
        raise CheckpointError(
            f"No checkpoint in {parent} is whole everywhere. {next(iter(damaged.values()))}"
        )
    return None


def numbered(team: Team, parent: Path, prefix: str) -> list[str]:
    """The folders PREFIX0, PREFIX1 and so on that any member has, highest first."""
    own = [path.name for path in parent.glob(f"{prefix}*") if path.name.removeprefix(prefix).isdecimal()]
    names = set().union(*team.gather([name for name in own if (parent / name).is_dir()]))
    return sorted(names, key=lambda name: (int(name.removeprefix(prefix)), name), reverse=True)


def _needed(team: Team, saved: Manifest, reader: Reader) -> Iterator[str]:
    """Between them, the members check every file that any of them reads."""
    is_same_job = (saved.world or len(saved.ranks)) == team.world
    own = next((disk for disk in saved.disks if team.rank in disk.ranks), None) if is_same_job else None
    here = {name for disk in ([own] if own else saved.disks[:1]) for name in disk.files}
    # In a local load, the ranks of one Mac reach one verdict only if each checks for all.
    stands_for = (
        [rank for rank in own.ranks if rank in team.ranks_on_this_mac]
        if own and not team.is_whole
        else [team.rank]
    )
    for name in filter(reader.reads, saved.files):
        if (rank := random_state_rank(name)) is not None:
            is_needed = rank in stands_for
        elif (rank := shard_rank(name)) is None:
            is_carried_over = saved.contents and name not in saved.contents  # It stays on its own disk.
            is_needed = name in here or (reader.layout.owns(name) and not is_carried_over)
        elif own and not reader.every_shard:
            # With model parallelism, the number in a shard's name is not that of the rank that reads it.
            is_needed = name in here and (rank in stands_for or rank not in own.ranks)
        else:  # Repartitioning takes all of ZeRO's shards, and nothing else that belonged to one rank.
            is_needed = "zero_pp_rank" in name
        if is_needed:
            yield name


def _check_files(team: Team, folder: Path, saved: Manifest | None, reader: Reader) -> None:
    edits: dict[str, str] = {}
    problem = None
    # The first release listed no contents, and let files be deleted from a checkpoint on one disk.
    if saved and (saved.contents or len(saved.disks) > 1):
        try:
            # In this order, since every rank is absent from a manifest that belongs to another save.
            edits = _edits(team, folder, saved, reader)
            _check_absent_ranks(team, folder, saved, reader)
        except _DamagedError as error:
            problem = f"{error} {_ANYWAY}"
        except OSError as error:
            problem = f"{team.who} cannot read the checkpoint in {folder}: {error}."
    common = {name: edits[name] for name in edits if reader.layout.owns(name) and is_from_one_writer(name)}
    views = team.gather([problem, common])
    if problem := next((problem for problem, _ in views if problem), None):
        raise _DamagedError(problem)
    for rank, (_, theirs) in enumerate(views):
        if unequal := sorted(name for name, _ in theirs.items() ^ views[0][1].items()):
            raise CheckpointError(
                f"{folder / unequal[0]} has been edited or deleted, but not alike for ranks 0 and {rank}, so "
                "they would resume differently. Make the same change on every Mac, or copy the file back."
            )
    for name, edit in edits.items():
        warn_once(f"{folder / name} {edit.partition(':')[0]}. The checkpoint is loaded as it is.")


def _check_absent_ranks(team: Team, folder: Path, saved: Manifest, reader: Reader) -> None:
    """A rank may have had no part in a local save, by the script's choice or by a kill."""
    for rank in saved.awaited:
        if rank < team.world and reader.reads(name := f"rank_{rank}_diloco.pt"):
            raise _DamagedError(
                f"Rank {rank} never finished its part of the save, so {folder / name} is missing or from "
                "another one. Under DiLoCo, every rank must call save_state."
            )
    if saved.world != team.world or team.rank in saved.ranks or not reader.random_state:
        return
    paths = [folder / name.format(rank=team.rank) for name in reader.random_state]
    for path in paths:
        # Trainer fails on such a file. Accelerate goes on without its own, which ends in .pkl.
        if path.suffix == ".pth" and path.exists() and not zipfile.is_zipfile(path):
            raise _DamagedError(f"{path} is cut short. Delete it to resume with other random numbers.")
    warn_once(
        f"Rank {team.rank} did not finish a part in this save, so {paths[0]} is missing or may be from "
        "another one. That rank goes on with other random numbers than an unbroken run."
    )


def _edits(team: Team, folder: Path, saved: Manifest, reader: Reader) -> dict[str, str]:
    """What has been done to each file that is not as the save left it. Raises if that is damage."""
    edits, listed = {}, {}
    for name in _needed(team, saved, reader):
        path, is_librarys = folder / name, reader.layout.owns(name)
        if path.is_file():
            if name in saved.contents:
                listed[path] = name
        elif not is_librarys and name not in saved.contents:
            continue  # A hook was still writing it, so it may have been a temporary file.
        elif reader.is_optional(name, folder) or (not is_librarys and may_be_edited(name)):
            edits[name] = "has been deleted"
        else:
            raise _DamagedError(f"{team.who} needs {path}, which is missing. {_remedy(saved, name, folder)}")
    for path, name in listed.items():
        sizes = [content.size for content in saved.contents[name]]
        if (size := path.stat().st_size) not in sizes and not may_be_edited(name):
            change = f"has {size:,} bytes, and {MANIFEST} lists {sizes[0]:,}"
            raise _DamagedError(f"{team.who} finds that {path} {change}. Restore it from a copy.")
    for path, digest in _digests(list(listed)).items():
        if Content(path.stat().st_size, digest) not in saved.contents[name := listed[path]]:
            if not may_be_edited(name) or (reader.layout.owns(name) and _is_broken_json(path)):
                raise _DamagedError(
                    f"{team.who} finds that {path} is not the file that {MANIFEST} lists: it is damaged, "
                    "edited, or from another save. Restore it from a copy."
                )
            edits[name] = f"has been edited since the save: {digest}"
    for name in set(reader.layout.find(folder)).difference(saved.files) if saved.contents else ():
        if (
            reader.layout.owns(name)
            and is_from_one_writer(name)
            and not may_be_edited(name)
            and reader.reads(name)
        ):
            warn_once(f"{folder / name} is no part of the save in its folder, but the library may load it.")
    return edits


def _is_broken_json(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
    except ValueError:
        return True
    return False


def _remedy(saved: Manifest, name: str, folder: Path) -> str:
    if len(saved.disks) == 1:
        return "Restore it from a copy."
    host = next(disk.host for disk in saved.disks if name in disk.files)
    if shard_rank(name) is not None:
        return (
            f"It was saved on {host}. Start the same Macs in the same order, or copy every Mac's {folder} "
            "into this one."
        )
    if all(name in disk.files for disk in saved.disks):
        return "Copy it from another Mac."
    return f"It was saved on {host} only. Copy it from there, and set save_on_each_node for later saves."


def _digests(paths: list[Path]) -> dict[Path, str]:
    keys = {path: (path.resolve(), durable.stamp(path)) for path in paths}
    found = {path: _known_digests[keys[path]] for path in paths if keys[path] in _known_digests}
    unknown = [path for path in paths if path not in found]
    fresh = dict(zip(unknown, digests.of_files(unknown), strict=True))
    _known_digests.clear()
    _known_digests.update({keys[path]: digest for path, digest in fresh.items()})
    return found | fresh
