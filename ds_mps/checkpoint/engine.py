"""`save_checkpoint` and `load_checkpoint` of a DeepSpeed engine."""

import os
import re
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ds_mps.checkpoint import disks, manifest, transaction
from ds_mps.checkpoint.manifest import CheckpointError, Disk, Manifest
from ds_mps.log import notice_once

# ZeRO's shards, NVMe offload's `offloaded_tensors/rank00`, and any other name that starts with a rank.
_OF_ONE_RANK = re.compile(r"(bf16_)?zero_pp_rank_\d|rank_?\d")


def is_for_all_ranks(name: str) -> bool:
    return not any(_OF_ONE_RANK.match(part) for part in Path(name).parts)


def save(engine: Any, destination: Path, tag: str, write: Callable[[str], Any]) -> Any:
    """Run `write(folder)`, which is DeepSpeed's own save, and make its files the checkpoint `tag`."""
    prefix = "" if Path(tag) == Path() else f"{Path(tag).as_posix()}/"

    def wanted(name: str) -> bool:
        # With model parallelism, DeepSpeed counts the model files of all slices before it loads one.
        counted = engine.mp_world_size > 1 and name.endswith("_model_states.pt")
        return counted or is_for_all_ranks(name.removeprefix(prefix))

    with transaction.saving(disks.Team(), destination) as saving:
        result = write(str(saving.folder))
        if engine.checkpoint_engine.is_decoupled():
            notice_once(
                "save_checkpoint waits for the decoupled writer, so that a kill cannot spoil the save."
            )
            engine._commit_decoupled_checkpoint()
        parts = [
            part._replace(files=[name.removeprefix(prefix) for name in part.files if name.startswith(prefix)])
            for part in saving.share(wanted)
        ]
        if saving.is_leader:
            Manifest(saving.save, parts).write(saving.folder / tag)
    if any(part.files != parts[0].files for part in parts):
        notice_once(
            f"The ranks see {len(parts)} different folders at {destination}, so each holds its own ranks' "
            "shards. Resume with the Macs in the same order; docs/checkpoints.md shows how to merge them.",
            key="checkpoint on several disks",
        )
    return result


def prepare_load(engine: Any, folder: Path, tag: str | None, *, module_only: bool) -> None:
    """Finish an interrupted save, and refuse to let the ranks resume from different checkpoints."""
    # DeepSpeed lets one rank load without the others. On one Mac that must not wait for them either.
    team = disks.Team(alone=disks.on_one_mac())
    transaction.recover(team, folder)
    if engine.load_universal_checkpoint():
        return
    if tag is None and (folder / "latest").is_file():
        tag = (folder / "latest").read_text().strip()
    try:
        report = _inspect(engine, None if tag is None else folder / tag, module_only)
    except CheckpointError as error:
        report = {"problem": str(error)}
    reports = team.gather({"host": socket.gethostname(), **report})
    for other in reports:
        if "problem" in other:
            raise CheckpointError(other["problem"])
    if len({other["save"] for other in reports}) > 1:
        views = "; ".join(f"rank {rank} on {r['host']} finds {r['found']}" for rank, r in enumerate(reports))
        raise CheckpointError(
            f"The ranks would resume from different checkpoints in {folder}: {views}. Pass a tag that every "
            "Mac has from the same save, or copy the checkpoint to the Macs that lack it."
        )


def _inspect(engine: Any, folder: Path | None, module_only: bool) -> dict[str, Any]:
    if folder is None or not folder.is_dir():
        return {"save": None, "found": "none"}
    saved = manifest.read(folder)
    if saved is None:
        return {"save": folder.name, "found": folder.name}
    if len(saved.parts) > 1 and (not module_only or engine.zero_optimization_partition_weights()):
        for part in _needed_parts(engine, saved):
            if missing := [name for name in part.files if not (folder / name).exists()]:
                raise CheckpointError(
                    f"Rank {engine.global_rank} on {socket.gethostname()} needs {folder / missing[0]}, which "
                    f"was saved on {part.host}. Start the same Macs in the same order, or copy every Mac's "
                    f"{folder} into this one."
                )
    return {"save": saved.save, "found": f"{folder.name} from save {saved.save}"}


def _needed_parts(engine: Any, saved: Manifest) -> list[Disk]:
    """With as many ranks as before, each needs what it had. Repartitioning takes every shard."""
    if sum(len(part.ranks) for part in saved.parts) != disks.Team().size or engine.zero_elastic_checkpoint():
        return saved.parts
    return [part for part in saved.parts if engine.global_rank in part.ranks]


def shard_names(engine: Any, folder: str, tag: str, bf16: bool) -> list[str] | None:
    """The names of all ranks' shards, provided that the only one this rank will open is here."""
    size = engine.loaded_checkpoint_dp_world_size
    group = engine.optimizer.dp_process_group
    if engine.zero_elastic_checkpoint() or size != dist.get_world_size(group):
        return None
    names = engine._get_mp_rank_zero_checkpoint_names(folder, tag, engine.checkpoint_mp_rank, size, bf16)
    return names if os.path.exists(names[dist.get_rank(group)]) else None
