"""The channel of each process group, from its first use to the end of the group or the process."""

import sys

import torch
import torch.distributed as dist

from ds_mps import settings
from ds_mps.comm.channel import Channel
from ds_mps.log import notice_once
from ds_mps.patching import versions
from ds_mps.transfer.host_view import zero_copy_works

_channels: dict[dist.ProcessGroup, Channel] = {}
# How long to wait for peers that may never come: for unfinished sends, and when exiting on an error.
_GRACE_SECONDS = 5.0


def channel_of(group: dist.ProcessGroup) -> Channel | None:
    """None for a group that does not run on gloo."""
    channel = _channels.get(group)
    if channel is None and torch.device("cpu") in group._device_types:
        backend = group._get_backend(torch.device("cpu"))
        if backend.name() == "gloo":
            known = dist.distributed_c10d._world.pg_group_ranks.get(group) or range(group.size())
            channel = _channels.setdefault(group, Channel(backend, group.rank(), list(known)))
    return channel


def release(storage: torch.UntypedStorage) -> None:
    for channel in list(_channels.values()):
        channel.release(storage)


def drain() -> None:
    """Finish the collectives that are queued on every group."""
    for channel in list(_channels.values()):
        channel.drain()


def close(group: dist.ProcessGroup | None = None, seconds: float | None = None) -> None:
    """Finish what is queued on one group, or on all."""
    for key in list(_channels) if group is None else [group]:
        if channel := _channels.pop(key, None):
            channel.close(seconds, _GRACE_SECONDS)


def announce() -> None:
    """Say once, on rank 0, that a job runs through ds_mps. This opens the device."""
    settings.check()
    versions.report_untested()
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    notice_once(
        f"active on mps:0 ({torch.backends.mps.get_name()}), {ranks} rank{'s' * (ranks > 1)}, "
        f"zero-copy {'on' if zero_copy_works() else 'off'}",
        key="active",
        rank=rank,
    )


def close_at_exit() -> None:
    close(seconds=_GRACE_SECONDS if hasattr(sys, "last_value") else None)


# A forked child has neither the worker threads nor the right to the sockets. It must not free the
# channels either, since gloo's destructor joins threads that only the parent has.
_inherited: list[Channel] = []


def forget_in_child() -> None:
    _inherited.extend(_channels.values())
    _channels.clear()
