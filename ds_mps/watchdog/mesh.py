"""Connects every rank to every other, over the link that gloo uses.

The store only introduces the ranks to each other, so losing it later costs nothing. The listener is
closed as soon as the expected ranks are in.
"""

import contextlib
import json
import os
import secrets
import selectors
import socket
import time
from typing import Any, NamedTuple

import psutil

from ds_mps.log import warn_once

LOOPBACK = "127.0.0.1"


class Connection(NamedTuple):
    rank: int
    host: str
    limit: float
    socket: socket.socket


def listening_address(hosts: set[str]) -> str:
    """Where gloo listens: on GLOO_SOCKET_IFNAME, or else at the host name. One Mac needs only loopback."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    for family in (socket.AF_INET, socket.AF_INET6):
        for address in psutil.net_if_addrs().get(interface, []):
            if address.family == family:
                return address.address
    if len(hosts) > 1:
        with contextlib.suppress(OSError):
            return str(socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0])
    return LOOPBACK


class Introductions:
    """The cards that the ranks leave for each other in the store."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank = store, rank
        # A store can outlive its group, so each start reads keys of its own.
        prefix = f"ds_mps/watchdog/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._prefix = f"{prefix}/{store.add(f'{prefix}/starts/{rank}', 1)}"

    def leave(self, topic: str, card: dict[str, Any]) -> None:
        self._store.set(f"{self._prefix}/{topic}/{self._rank}", json.dumps(card))

    def collect(self, topic: str, ranks: list[int], seconds: float) -> dict[int, dict[str, Any]]:
        """The cards of those `ranks` that leave one in time."""
        keys = {rank: f"{self._prefix}/{topic}/{rank}" for rank in ranks}
        waited, pause = 0.0, 0.001
        while keys and not self._store.check(list(keys.values())) and waited < seconds:
            time.sleep(pause)
            waited, pause = waited + pause, min(2 * pause, 0.05)
        present = {rank: key for rank, key in keys.items() if self._store.check([key])}
        return {rank: json.loads(self._store.get(key)) for rank, key in present.items()}


def connect(store: Any, rank: int, world_size: int, limit: float, seconds: float) -> list[Connection]:
    """Reach the ranks that run a watchdog. With a `limit` of 0, only tell them that this one does not."""
    introductions = Introductions(store, rank)
    password = secrets.token_hex(16)
    introductions.leave("host", {"host": socket.gethostname(), "limit": limit, "password": password})
    if not limit:
        return []
    others = [other for other in range(world_size) if other != rank]
    cards = {r: card for r, card in introductions.collect("host", others, seconds).items() if card["limit"]}
    address = listening_address({socket.gethostname(), *(card["host"] for card in cards.values())})
    family, *_, where = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    sockets = {}
    with socket.create_server(where, family=family, backlog=world_size + 8) as listener:
        introductions.leave("port", {"address": address, "port": listener.getsockname()[1]})
        # Rank 0 may take the store with it once all have called, so finish with the store first.
        ports = introductions.collect("port", list(cards), seconds)
        for other in (other for other in ports if other < rank):
            with contextlib.suppress(OSError):
                sockets[other] = _call(
                    ports[other], address, _greeting(cards[other]["password"], rank), seconds
                )
        callers = {_greeting(password, other): other for other in ports if other > rank}
        sockets |= _answer(listener, callers, seconds)
    if unwatched := [str(other) for other in others if other not in sockets]:
        warn_once(
            f"The watchdog of rank {rank} has no connection to rank {', '.join(unwatched)}, and will not "
            "notice its loss. Check that ds_mps is on there, that DS_MPS_WATCHDOG_TIMEOUT is not 0, and "
            "that no firewall blocks Python."
        )
    return [
        Connection(
            other, _describe(cards[other]["host"], ports[other]["address"]), cards[other]["limit"], link
        )
        for other, link in sockets.items()
    ]


def _describe(host: str, address: str) -> str:
    return host if address == LOOPBACK else f"{host} ({address})"


def _greeting(password: str, rank: int) -> bytes:
    return f"{password}{rank:08d}".encode()


def _call(card: dict[str, Any], own_address: str, greeting: bytes, seconds: float) -> socket.socket:
    # The scope of a link-local IPv6 address names an interface of the caller.
    scope = "".join(own_address.partition("%")[1:])
    link = socket.create_connection((card["address"].partition("%")[0] + scope, card["port"]), seconds)
    link.sendall(greeting)
    return link


def _answer(listener: socket.socket, callers: dict[bytes, int], seconds: float) -> dict[int, socket.socket]:
    """Accept the ranks that know their greeting. Anything else that connects is dropped."""
    links: dict[int, socket.socket] = {}
    length = max(map(len, callers), default=0)
    heard: dict[socket.socket, bytes] = {}
    deadline = time.monotonic() + seconds
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ, listener)
        while len(links) < len(callers) and time.monotonic() < deadline:
            for key, _ in selector.select(deadline - time.monotonic()):
                if key.data is listener:
                    with contextlib.suppress(ConnectionError):
                        caller = listener.accept()[0]
                        heard[caller] = b""
                        selector.register(caller, selectors.EVENT_READ, caller)
                    continue
                caller, data = key.data, b""
                with contextlib.suppress(OSError):
                    data = caller.recv(length - len(heard[caller]))
                heard[caller] += data
                if not data or len(heard[caller]) == length:
                    selector.unregister(caller)
                    if heard[caller] in callers:
                        links[callers[heard.pop(caller)]] = caller
    for stranger in heard:
        stranger.close()
    return links
