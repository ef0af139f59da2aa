"""The owner of what lives as long as the default process group.

That is the choice of interface, the groups' channels and the watchdog, with what they need at exit and
after a fork. This module is first imported when a group starts, so a process without one has none of it.
"""

import atexit
import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ds_mps.comm import advice, dispatch, groups
from ds_mps.compat.deepspeed.advice import SLOW_LINK
from ds_mps.host import loopback, open_files, spawning
from ds_mps.watchdog import rank as watchdog

_held = contextlib.ExitStack()


def adopt() -> None:
    """Serve a default group that started before ds_mps did."""
    dispatch.register()


@contextlib.contextmanager
def starting(init_method: str | None, world_size: int) -> Iterator[None]:
    """Around torch's `init_process_group`. If that raises, nothing of ours is left behind."""
    spawning.refuse_unguarded_script()
    open_files.raise_limit()
    _release_if_ended()  # torch has private ways to end a group too.
    dispatch.register()
    with contextlib.ExitStack() as stack:
        stack.enter_context(loopback.if_all_ranks_are_here(init_method, world_size))
        yield
        stack.callback(groups.close)
        if dist.get_world_size() > 1:
            if not SLOW_LINK.is_skipped:
                stack.enter_context(advice.watching_optimizers())
            if "gloo" in dist.get_backend_config():
                watchdog.start(
                    dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
                )
                stack.callback(watchdog.stop)
        _held.enter_context(stack.pop_all())


@contextlib.contextmanager
def destroying(group: Any) -> Iterator[None]:
    """Around torch's `destroy_process_group`. Queued collectives finish before gloo closes its sockets."""
    groups.close(None if group is dist.group.WORLD else group)
    yield
    _release_if_ended()


def _release_if_ended() -> None:
    if not dist.is_initialized():
        _held.close()


@atexit.register
def _at_exit() -> None:
    watchdog.at_exit()
    groups.close_at_exit()


def _in_forked_child() -> None:
    watchdog.disown()
    groups.forget_in_child()


os.register_at_fork(after_in_child=_in_forked_child)
