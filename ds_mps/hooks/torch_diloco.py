"""What `ds_mps.DiLoCo` and the slow-link advice need to know of a plain PyTorch loop."""

import sys
from collections.abc import Callable
from typing import Any

from ds_mps.patching import patch


@patch(
    "torch.amp.grad_scaler:GradScaler.step",
    why="A step skipped on overflow runs no optimizer hook, so DiLoCo's ranks would count differently.",
    remove_when="GradScaler has a hook for skipped steps.",
)
def count_skipped_steps(
    original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    if "ds_mps.diloco" not in sys.modules:
        return original(scaler, optimizer, *args, **kwargs)
    from ds_mps.diloco.loop import counted_even_if_skipped

    with counted_even_if_skipped(optimizer):
        return original(scaler, optimizer, *args, **kwargs)


@patch(
    "torch.distributed.distributed_c10d:init_process_group",
    why="Nothing tells the user that the link, and not the GPU, sets the pace.",
    remove_when="torch has a hook for the start of a process group.",
)
def advise_loop_on_slow_link(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch.distributed as dist

    result = original(*args, **kwargs)
    if dist.get_world_size() > 1:
        from ds_mps.comm import advice

        advice.watch_optimizers()
    return result
