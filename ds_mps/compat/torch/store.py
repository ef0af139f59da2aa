"""Decides where torch's store listens. Left alone it listens on every interface, and asks for no password."""

import contextlib
import contextvars
import errno
import os
from collections.abc import Callable, Iterator
from typing import Any

from ds_mps.patching import Group, entry_points
from ds_mps.patching.entry_points import EntryPoint

_UNTIL = "TCPStore listens only at the address that it is given."
# TCPStore is written in C++, so it has no signature to bind arguments with.
_PARAMETERS = (
    *("host_name", "port", "world_size", "is_master", "timeout"),
    *("wait_for_workers", "multi_tenant", "master_listen_fd", "use_libuv"),
)

STORE = Group(
    "store-on-loopback",
    "keeping a job on one Mac off the network",
    needed_by=(entry_points.INIT_PROCESS_GROUP, EntryPoint("torch.distributed.run:run")),
)
_clients_are_here = contextvars.ContextVar("clients_are_here", default=False)


@contextlib.contextmanager
def serving(*, only_this_mac: bool) -> Iterator[None]:
    """Around code that makes a job's stores. Those that a script makes for itself are left as they are."""
    token = _clients_are_here.set(only_this_mac)
    try:
        yield
    finally:
        _clients_are_here.reset(token)


def _only_address(host: str) -> str | None:
    """The one address at which the store for `host` listens, or None for every interface.

    A loopback `host` is not enough by itself: the first of several Macs may call itself localhost.
    """
    from ds_mps.host import loopback

    return loopback.address_of(host) if _clients_are_here.get() else None


@STORE.patch(
    "torch.distributed.rendezvous:_create_c10d_store",
    why="Even a lone rank opens its store to the whole network.",
    remove_when=_UNTIL,
    uses=["_torchelastic_use_agent_store"],
)
def store_for_the_ranks_here(
    original: Callable[..., Any],
    hostname: str,
    port: int,
    rank: int,
    world_size: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    import torch.distributed as dist
    from torch.distributed.rendezvous import _torchelastic_use_agent_store

    from ds_mps.host import local_ranks, loopback

    has_launcher = local_ranks.stated_local_rank_count() or _torchelastic_use_agent_store()
    if (rank, world_size) == (0, 1) and loopback.address_of(hostname) and not has_launcher:
        return dist.HashStore()
    with serving(only_this_mac=loopback.carries_gloo()):
        return original(hostname, port, rank, world_size, *args, **kwargs)


@STORE.patch(
    "torch.distributed.rendezvous:TCPStore.__init__",
    why="The store listens on every interface, whatever address it is given.",
    remove_when=_UNTIL,
)
def store_listens_at_one_address(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    given = {**dict(zip(_PARAMETERS, args, strict=False)), **kwargs}
    address = _only_address(given.get("host_name", ""))
    if address is None or given.get("master_listen_fd") is not None:
        return original(self, *args, **kwargs)
    given["host_name"] = address  # For clients too, which would try "localhost" as ::1 first.
    if given.get("is_master"):
        given |= _listener(address, given["port"], shared=given.get("multi_tenant", False))
    return original(self, **given)


def _listener(address: str, port: int, *, shared: bool) -> dict[str, int]:
    """The arguments that hand TCPStore a listening socket, which it then owns."""
    import torch.distributed as dist

    from ds_mps.host import ports

    try:
        listener = ports.listen(address, port)
    except OSError as error:
        if shared and error.errno == errno.EADDRINUSE and ports.is_ours(port):
            return {}  # torch joins the server that this process has on that port.
        # torch's own type and words, on which torchrun and other callers try again.
        raise dist.DistNetworkError(
            f"torch's store cannot listen at {address}, port {port}: {errno.errorcode[error.errno or 0]}, "
            f"{os.strerror(error.errno or 0).lower()}. If another job has that port, stop it, or choose "
            "another with --master_port, --main_process_port or MASTER_PORT."
        ) from None
    return {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
