"""Accelerate's `save_state` as one step, which a kill cannot leave half done."""

from collections.abc import Callable
from typing import Any

from ds_mps.patching import Group, entry_points

CHECKPOINTS = Group("accelerate-checkpoints", "a safe save_state", needed_by=entry_points.ACCELERATOR)


@CHECKPOINTS.patch(
    "accelerate.accelerator:Accelerator.save_state",
    why="It overwrites or deletes the last checkpoint before the new one is whole, on one disk only.",
    remove_when="Accelerate replaces a checkpoint atomically, on every node's disk.",
    uses=["project_configuration", "save_iteration"],
)
def save_state_safely(
    original: Callable[..., Any], accelerator: Any, output_dir: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from ds_mps.checkpoint.accelerator import save

    return save(accelerator, output_dir, lambda folder: original(accelerator, folder, *args, **kwargs))


@CHECKPOINTS.patch(
    "accelerate.accelerator:Accelerator.load_state",
    why="A save that was killed while its files were being moved into place must be finished first.",
    remove_when="save_state_safely is removed.",
)
def finish_save_before_load_state(
    original: Callable[..., Any], accelerator: Any, input_dir: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from ds_mps.checkpoint.accelerator import prepare_load

    return original(accelerator, prepare_load(accelerator, input_dir), *args, **kwargs)
