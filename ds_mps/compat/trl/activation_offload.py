"""TRL's own offloading of activations."""

from collections.abc import Callable
from typing import Any

from ds_mps.errors import ConfigError
from ds_mps.patching import Group, entry_points

REFUSAL = Group(
    "trl-activation-offload",
    "the refusal of TRL's activation_offloading",
    needed_by=entry_points.TRAINER,
    when=lambda trainer: getattr(trainer.args, "activation_offloading", False),
    any_device=True,
)


@REFUSAL.patch(
    "trl.models.activation_offloading:OffloadActivations.__init__",
    why="It needs streams, which mps lacks before torch 2.15, and non-blocking copies, which are unsafe.",
    remove_when="mps has streams, and non-blocking copies to it keep their source alive.",
)
def trl_refuses_activation_offload(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    raise ConfigError(
        "TRL's activation_offloading is refused on a Mac: its copies can read freed memory, and it would "
        "free nothing, since the CPU and the GPU share their memory. Use gradient_checkpointing instead."
    )
