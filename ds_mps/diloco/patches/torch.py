"""Lets DiLoCo count the steps that a loss scaler skips."""

from collections.abc import Callable
from typing import Any

from ds_mps.patching import Group

SKIPPED_STEPS = Group("diloco-skipped-steps", "DiLoCo", on_demand=True)


@SKIPPED_STEPS.patch(
    "torch.amp.grad_scaler:GradScaler.step",
    why="A step skipped on overflow runs no optimizer hook, so DiLoCo's ranks would count differently.",
    remove_when="GradScaler has a hook for skipped steps.",
)
def count_skipped_steps(
    original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    from ds_mps.diloco.loop import counted_even_if_skipped

    with counted_even_if_skipped(optimizer):
        return original(scaler, optimizer, *args, **kwargs)
