"""How Accelerate's loaders put a batch on the GPU."""

from collections.abc import Callable
from typing import Any

from ds_mps.log import warn_once
from ds_mps.patching import Group, entry_points

BATCHES = Group(
    "accelerate-batches", "moving batches to the GPU", needed_by=entry_points.ACCELERATOR, any_device=True
)


@BATCHES.patch(
    "accelerate.utils.operations:send_to_device",
    why="A non-blocking copy to mps can read a freed batch, and loaders make Python floats float64.",
    remove_when="Non-blocking copies to mps keep their source alive, and mps has float64.",
)
def batches_move_safely(
    original: Callable[..., Any],
    tensor: Any,
    device: Any,
    non_blocking: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    import torch

    # The original comes back here for each member of a nested batch.
    if isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float64 and str(device).startswith("mps"):
        warn_once(
            "A batch holds float64 values, which a Mac's GPU lacks, so they are rounded to float32. "
            "To choose for yourself, convert them in the dataset."
        )
        tensor = tensor.float()
    return original(tensor, device, False, *args, **kwargs)
