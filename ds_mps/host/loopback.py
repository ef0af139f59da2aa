"""Keeps a job on one Mac on loopback. gloo binds to the host name's address, which often does not resolve."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from urllib.parse import urlparse

from ds_mps.host.local_ranks import stated_local_rank_count

_VARIABLE = "GLOO_SOCKET_IFNAME"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextlib.contextmanager
def if_all_ranks_are_here(init_method: str | None, world_size: int) -> Iterator[None]:
    """The user's own choice of interface stands."""
    url = urlparse(init_method or "env://")
    master = os.environ.get("MASTER_ADDR", "") if url.scheme == "env" else url.hostname or ""
    ranks = str(world_size) if world_size > 0 else os.environ.get("WORLD_SIZE")
    here = stated_local_rank_count()
    # The master's address is the weaker sign: the first of several Macs may call itself localhost.
    is_local = ranks == str(here) if here and ranks else ranks == "1" or _is_loopback(master)
    if not is_local or _VARIABLE in os.environ:
        yield
        return
    os.environ[_VARIABLE] = "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)
