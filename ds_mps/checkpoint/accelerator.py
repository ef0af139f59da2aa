"""`save_state` and `load_state` of Accelerate, which keep more files beside DeepSpeed's."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_mps.checkpoint import disks, transaction
from ds_mps.checkpoint.engine import is_for_all_ranks

NUMBERED = "checkpoints"


def _place(accelerator: Any, folder: Any) -> tuple[disks.Team, Path] | None:
    """Who saves together, and the folder that holds the unfinished save. None leaves it to Accelerate."""
    kind = accelerator.distributed_type.value
    # The ranks of FSDP and Megatron write one set of files between them, in a way of their own.
    if kind in ("FSDP", "MEGATRON_LM"):
        return None
    if accelerator.project_configuration.automatic_checkpoint_naming:
        # The unfinished save lies beside checkpoints/, since Accelerate would load any entry inside it.
        return (disks.Team(), Path(accelerator.project_dir)) if accelerator.project_dir else None
    # Without DeepSpeed, scripts often call save_state on the main process only.
    return (disks.Team(alone=kind != "DEEPSPEED"), Path(folder)) if folder else None


def save(accelerator: Any, folder: Any, write: Callable[[Any], Any]) -> Any:
    """Run `write(folder)`, which is Accelerate's own save, as one transaction."""
    if (place := _place(accelerator, folder)) is None:
        return write(folder)
    team, root = place
    project = accelerator.project_configuration
    numbered = project.automatic_checkpoint_naming
    name = f"{NUMBERED}/checkpoint_{accelerator.save_iteration}" if numbered else ""
    with transaction.saving(team, root) as saving:
        if numbered and any(team.gather((root / name).exists())):
            raise ValueError(
                f"Checkpoint directory {root / name} already exists. After resuming, set "
                "accelerator.project_configuration.iteration to the next free number."
            )
        # Accelerate's numbering deletes old checkpoints before it has written the new one.
        project.automatic_checkpoint_naming = False
        try:
            write(str(saving.folder / name))
        finally:
            project.automatic_checkpoint_naming = numbered
        saving.share(is_for_all_ranks)
    if numbered and project.total_limit is not None:
        if saving.is_leader:
            _keep_newest(root / name, project.total_limit)
        team.barrier()
    return root / name


def _newest_first(folder: Path) -> list[Path]:
    found = {
        int(match[1]): path
        for path in folder.glob("checkpoint_*")
        if (match := re.fullmatch(r"checkpoint_(\d+)", path.name))
    }
    return [found[number] for number in sorted(found, reverse=True)]


def _keep_newest(just_saved: Path, limit: int) -> None:
    others = [path for path in _newest_first(just_saved.parent) if path != just_saved]
    for path in others[max(limit - 1, 0) :]:
        shutil.rmtree(path)


def prepare_load(accelerator: Any, folder: Any) -> Any:
    """Finish an interrupted save, and return the folder to load."""
    if place := _place(accelerator, folder and Path(folder).expanduser()):
        team, root = place
        together = accelerator.distributed_type.value == "DEEPSPEED" or folder is None
        transaction.recover(team if together and not disks.on_one_mac() else disks.Team(alone=True), root)
        # Accelerate's own search fails on the .DS_Store that Finder leaves in a folder it has shown.
        if folder is None and (numbered := _newest_first(root / NUMBERED)):
            return str(numbered[0])
    return folder
