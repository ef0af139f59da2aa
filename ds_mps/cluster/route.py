"""Which of this Mac's interfaces leads to the first Mac, for launchers that are given only its address."""

import ipaddress
import socket

import psutil

from ds_mps.errors import ConfigError


def interface_towards(host: str, *, is_own: bool) -> str:
    """`is_own` says that this is the first Mac, so that `host` must be one of its addresses."""
    owners = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
    try:
        address = socket.gethostbyname(host)
        local = address if is_own else _source_address(address)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot find the first Mac at {host!r}: {error}. Check the cable, and give its IPv4 address."
        ) from None
    if ipaddress.ip_address(address).is_loopback and host not in (address, "localhost"):
        raise ConfigError(
            f"Here {host} means {address}, which other Macs cannot reach. "
            "Give the first Mac's IPv4 address on the link to use."
        )
    if local not in owners:
        raise ConfigError(
            f"{host} is given as the first Mac's address, but this Mac has only {', '.join(owners)}. "
            "Correct the address or this Mac's rank."
        )
    return owners[local]


def _source_address(address: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # Consults the routing table, and sends nothing.
        return probe.getsockname()[0]
