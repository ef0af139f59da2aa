"""Finds a port for torch's store, which listens on every address of the first host."""

import errno
import socket

from ds_mps.host import machine


def _bind(family: socket.AddressFamily, address: str, port: int) -> int:
    with socket.socket(family) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # As the store does, to ignore TIME_WAIT.
        trial.bind((address, port))
        return trial.getsockname()[1]


def is_free(port: int) -> bool:
    # macOS allows a bind to every address while another program holds one of them, so try each.
    ipv4 = ["", *(interface.address for interface in machine.interfaces())]
    for family, address in [*((socket.AF_INET, address) for address in ipv4), (socket.AF_INET6, "::")]:
        try:
            _bind(family, address, port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
            if family == socket.AF_INET:  # IPv6 may be turned off.
                raise
    return True


def choose() -> int:
    """Not a fixed default: two jobs started together would both find it free, and join each other."""
    while not is_free(port := _bind(socket.AF_INET, "", 0)):
        pass
    return port
