"""Activation checkpointing under FSDP2."""

from collections.abc import Callable
from typing import Any

from ds_mps.hooks.accelerate_state import accelerate_is_on_mps
from ds_mps.patching import patch


@patch(
    "accelerate.utils.fsdp_utils:fsdp2_apply_ac",
    why="Layers are recomputed with other dropout masks, so their gradients are silently wrong.",
    remove_when="fsdp2_apply_ac no longer passes preserve_rng_state=False.",
    required=True,
)
def fsdp2_recomputes_the_same_dropout(original: Callable[..., Any], accelerator: Any, model: Any) -> Any:
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper

    users_own = set(model.modules())
    model = original(accelerator, model)
    if accelerate_is_on_mps():
        for module in set(model.modules()) - users_own:
            if isinstance(module, CheckpointWrapper):
                module.checkpoint_fn.keywords["preserve_rng_state"] = True
    return model
