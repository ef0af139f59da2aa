"""Trainer's checkpoints. Each gets a folder of its own, and counts once it has its trainer_state.json."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_mps.checkpoint import disks, transaction
from ds_mps.checkpoint.engine import is_for_all_ranks
from ds_mps.checkpoint.manifest import CheckpointError
from ds_mps.checkpoint.staging import files_in
from ds_mps.log import notice_once

STATE = "trainer_state.json"


def _times(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_mtime_ns for name in files_in(folder)}


def mark_unfinished(folder: Path) -> None:
    """An earlier run's state would vouch for a folder that a kill leaves with files of both runs."""
    (folder / STATE).unlink(missing_ok=True)


def save(trainer: Any, folder: Path, write: Callable[[], None]) -> None:
    """Run `write`, Trainer's own save, and give the other disks what only its main process writes."""
    from transformers.trainer_utils import rotate_checkpoints

    team, limit = disks.Team(), trainer.args.save_total_limit
    run_folder = folder.parent
    before = _times(folder)

    def written(folder: Path) -> list[str]:
        fresh = [name for name, time in _times(folder).items() if before.get(name) != time]
        return sorted(fresh, key=lambda name: name == STATE)

    # Nothing is staged, since the folder is new. The transaction finds out who shares a disk.
    with transaction.saving(team, run_folder) as saving:
        # Trainer records a checkpoint as the best only if its folder exists, so every disk needs the folder.
        folder.mkdir(exist_ok=True)
        mark_unfinished(folder)
        team.barrier()
        # Old checkpoints must stay until every disk has the new one.
        trainer.args.save_total_limit = None
        try:
            write()
        finally:
            trainer.args.save_total_limit = limit
        saving.share(is_for_all_ranks, folder, written)
    if saving.is_leader:
        rotate_checkpoints(str(run_folder), limit, trainer.state.best_model_checkpoint, use_mtime=True)
    team.barrier()


def _step_of(checkpoint: Path) -> int | None:
    try:
        return int(json.loads((checkpoint / STATE).read_bytes())["global_step"])
    except (OSError, ValueError, KeyError):
        return None


def checkpoint_to_resume(run_folder: Path, asked: Any) -> Any:
    """What to pass on as `resume_from_checkpoint`. For True, the newest that is whole on every disk."""
    team = disks.Team(alone=disks.on_one_mac())
    if asked is not True:
        steps = team.gather(_step_of(Path(asked)) if asked else None)
        if len(set(steps)) > 1:
            raise CheckpointError(
                f"The ranks would resume from different steps, {steps} by rank, where None is no whole "
                "checkpoint. Pass resume_from_checkpoint=True to take the newest one that every Mac has."
            )
        return asked
    found = {path.name.removeprefix("checkpoint-"): path for path in run_folder.glob("checkpoint-*")}
    started = {int(step): path for step, path in found.items() if step.isdecimal() and path.is_dir()}
    whole = team.gather([step for step, path in started.items() if _step_of(path) is not None])
    common = set(whole[0]).intersection(*whole)
    if not common:
        if any(whole):
            raise CheckpointError(
                f"No checkpoint in {run_folder} is whole on every Mac; by rank, they have the steps {whole}. "
                "Copy one checkpoint's folder to the Macs that lack it."
            )
        return asked  # Trainer has its own error for this.
    if max(started) > max(common):
        notice_once(f"Resuming from step {max(common)}, since {started[max(started)]} was never finished.")
    return str(started[max(common)])
