"""Keeps a job on one Mac on loopback. gloo binds to the host name's address, which often does not resolve."""

import ipaddress
import os
import socket
from urllib.parse import urlparse

from ds_mps.host.local_ranks import stated_local_rank_count

_VARIABLE = "GLOO_SOCKET_IFNAME"
_set_by_us = False


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def use_loopback_if_local(init_method: str | None, world_size: int) -> None:
    """The user's own choice of interface stands."""
    global _set_by_us
    if _set_by_us:
        os.environ.pop(_VARIABLE, None)
    url = urlparse(init_method or "env://")
    master = os.environ.get("MASTER_ADDR", "") if url.scheme == "env" else url.hostname or ""
    ranks = str(world_size) if world_size > 0 else os.environ.get("WORLD_SIZE")
    here = stated_local_rank_count()
    # The master's address is the weaker sign: the first of several Macs may call itself localhost.
    is_local = ranks == str(here) if here and ranks else ranks == "1" or _is_loopback(master)
    _set_by_us = is_local and _VARIABLE not in os.environ
    if _set_by_us:
        os.environ[_VARIABLE] = "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"
