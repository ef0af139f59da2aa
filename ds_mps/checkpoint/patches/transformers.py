"""Trainer's checkpoints with each Mac on its own disk, and resuming after a kill during a save."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_mps.patching import Group, entry_points

_TRAINER = "transformers.trainer:Trainer"


def _is_on_several_macs(trainer: Any) -> bool:
    from ds_mps.checkpoint.disks import on_one_mac

    return not on_one_mac()


WHOLE = Group("trainer-checkpoints", "resuming Trainer after a killed save", needed_by=entry_points.TRAINER)
SHARED = Group(
    "trainer-several-disks",
    "Trainer's checkpoints on several Macs",
    needed_by=entry_points.TRAINER,
    when=_is_on_several_macs,
)


def _folder(trainer: Any, trial: Any) -> Path:
    return Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")


@SHARED.patch(
    f"{_TRAINER}._save_checkpoint",
    why="Only the main process writes the trainer's state and deletes old checkpoints, on its own disk.",
    remove_when="Trainer notices by itself that the nodes share no disk.",
    uses=["_get_output_dir", "transformers.trainer_utils:rotate_checkpoints"],
    order=20,
)
def share_trainer_checkpoint(original: Callable[..., None], trainer: Any, model: Any, trial: Any) -> None:
    from ds_mps.checkpoint.trainer import save

    if not _is_on_several_macs(trainer):
        return original(trainer, model, trial)
    return save(trainer, _folder(trainer, trial), lambda: original(trainer, model, trial))


@WHOLE.patch(
    f"{_TRAINER}._save_checkpoint",
    why="A folder that is being overwritten passes for a whole checkpoint.",
    remove_when="Trainer replaces a checkpoint atomically.",
    uses=["_get_output_dir"],
    order=10,
)
def mark_checkpoint_unfinished(original: Callable[..., None], trainer: Any, model: Any, trial: Any) -> None:
    from ds_mps.checkpoint.trainer import mark_unfinished

    if trainer.args.should_save:
        mark_unfinished(_folder(trainer, trial))
    original(trainer, model, trial)


@WHOLE.patch(
    f"{_TRAINER}.train",
    why="Each rank resumes from the newest folder on its disk, even one whose save was killed.",
    remove_when="Trainer skips unfinished checkpoints, and its ranks agree on one.",
)
def resume_from_whole_checkpoint(
    original: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from ds_mps.checkpoint.trainer import checkpoint_to_resume

    checkpoint = checkpoint_to_resume(Path(trainer.args.output_dir), resume_from_checkpoint)
    return original(trainer, checkpoint, *args, **kwargs)
