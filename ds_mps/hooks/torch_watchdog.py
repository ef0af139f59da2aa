"""Runs the watchdog for as long as the default process group exists, whichever launcher made it."""

import sys
from collections.abc import Callable
from typing import Any

from ds_mps.patching import patch

_RANK_SIDE = "ds_mps.watchdog.rank"
_GLOO_NOTICES = "gloo on macOS fails the pending operations of a peer that has died or fallen silent."


@patch(
    "torch.distributed.distributed_c10d:init_process_group",
    why="gloo on macOS does not notice a lost peer, so the survivors wait out its timeout in silence.",
    remove_when=_GLOO_NOTICES,
)
def start_watchdog(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from torch.distributed import distributed_c10d as c10d

    result = original(*args, **kwargs)
    if c10d.get_world_size() > 1 and "gloo" in c10d.get_backend_config():
        from ds_mps.watchdog import rank

        rank.start(c10d._get_default_store(), c10d.get_rank(), c10d.get_world_size())
    return result


@patch(
    "torch.distributed.distributed_c10d:destroy_process_group",
    why="A rank that has left the group must neither be missed by the watchdog nor be ended by it.",
    remove_when=_GLOO_NOTICES,
)
def stop_watchdog(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from torch.distributed import distributed_c10d as c10d

    result = original(*args, **kwargs)
    if not c10d.is_initialized() and (rank := sys.modules.get(_RANK_SIDE)):
        rank.stop()
    return result


@patch(
    "os:_exit",
    why="os._exit(0) skips atexit, so the watchdog would take a rank that finished for one that was killed.",
    remove_when=_GLOO_NOTICES,
)
def goodbye_before_os_exit(original: Callable[[int], None], status: int) -> None:
    try:
        rank = sys.modules.get(_RANK_SIDE)
        if rank and rank.exiting(f"exit code {status}" if status else ""):
            status = status or 1
    finally:
        original(status)
