"""Accelerate's saves under DiLoCo: the merged model for use, and each worker's own state for resuming."""

import sys
from collections.abc import Callable
from typing import Any

from ds_mps.patching import patch

_UNTIL = "Accelerate knows of training in which the ranks' weights differ."


@patch(
    "accelerate.accelerator:Accelerator.get_state_dict",
    why="It takes one rank's weights for the model, as do save_model and Trainer through it.",
    remove_when=_UNTIL,
)
def get_merged_state_dict(
    original: Callable[..., Any], accelerator: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    if "ds_mps.diloco" not in sys.modules:
        return original(accelerator, model, *args, **kwargs)
    from ds_mps.diloco.saving import merged_state_dict

    return merged_state_dict(model, lambda: original(accelerator, model, *args, **kwargs))


@patch(
    "accelerate.checkpointing:save_accelerator_state",
    why="Only the main process saves its weights and optimizer, and each DiLoCo worker has its own.",
    remove_when=_UNTIL,
)
def save_diloco_workers(
    original: Callable[..., Any],
    output_dir: Any,
    model_states: Any,
    optimizers: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    result = original(output_dir, model_states, optimizers, *args, **kwargs)
    if "ds_mps.diloco" in sys.modules:
        from pathlib import Path

        from ds_mps.diloco.loop import save_workers

        save_workers(Path(output_dir), optimizers)
    return result


@patch(
    "accelerate.checkpointing:load_accelerator_state",
    why="Every rank loads the main process's weights and optimizer, and each DiLoCo worker has its own.",
    remove_when=_UNTIL,
)
def load_diloco_workers(
    original: Callable[..., Any], input_dir: Any, models: Any, optimizers: Any, *args: Any, **kwargs: Any
) -> Any:
    from pathlib import Path

    from ds_mps.diloco.loop import load_workers

    result = original(input_dir, models, optimizers, *args, **kwargs)
    load_workers(Path(input_dir), optimizers)
    return result
