"""Trainer's checkpoints with each Mac on its own disk, and resuming after a kill during a save."""

from collections.abc import Callable
from typing import Any

from ds_mps.patching import patch


@patch(
    "transformers.trainer:Trainer._save_checkpoint",
    why="Only the main process writes the trainer's state and deletes old checkpoints, on its own disk.",
    remove_when="Trainer notices by itself that the nodes share no disk.",
)
def share_trainer_checkpoint(original: Callable[..., None], trainer: Any, model: Any, trial: Any) -> None:
    from pathlib import Path

    from ds_mps.checkpoint.disks import on_one_mac
    from ds_mps.checkpoint.trainer import mark_unfinished, save

    if trainer.args.device.type != "mps":
        return original(trainer, model, trial)
    folder = Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
    if not on_one_mac():
        return save(trainer, folder, lambda: original(trainer, model, trial))
    if trainer.args.should_save:
        mark_unfinished(folder)
    return original(trainer, model, trial)


@patch(
    "transformers.trainer:Trainer.train",
    why="Each rank resumes from the newest folder on its disk, even one whose save was killed.",
    remove_when="Trainer skips unfinished checkpoints, and its ranks agree on one.",
)
def resume_from_whole_checkpoint(
    original: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from pathlib import Path

    from ds_mps.checkpoint.trainer import checkpoint_to_resume

    if trainer.args.device.type == "mps":
        resume_from_checkpoint = checkpoint_to_resume(Path(trainer.args.output_dir), resume_from_checkpoint)
    return original(trainer, resume_from_checkpoint, *args, **kwargs)
