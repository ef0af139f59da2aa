"""Decides, from heartbeats and the time, whether a peer is lost or only slow. Does no I/O.

Watchdogs exchange JSON objects with these keys:

    waiting   a heartbeat: the operation that the sender's rank has been stuck in since the last one, or ""
    ending    the sender's rank is about to exit: with this error, or cleanly if it is ""
    lost      with `cause`: the sender has given up on this rank, and so is ending its own
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ds_mps.watchdog.board import Activity

# Whatever the limit, a peer's watchdog gets this long to start.
START_SECONDS = 30.0
# Once a rank has left, those that remain may be busy with one long operation in a group of their own,
# so they are given this many limits before they count as waiting for it.
PATIENCE_FOR_SUBGROUPS = 4


@dataclass
class Peer:
    rank: int
    host: str
    heard_at: float | None = None
    moved_at: float = 0.0
    waiting: str = ""
    ending: str | None = None
    ending_at: float = 0.0
    left_at: float | None = None

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}"


class Loss(NamedTuple):
    rank: int
    cause: str
    remedy: str


class Judge:
    def __init__(self, rank: int, peers: list[Peer], limit: float) -> None:
        self.rank, self.limit = rank, limit
        self.peers = {peer.rank: peer for peer in peers}
        self.loss: Loss | None = None
        self._now = 0.0
        self._activity = Activity()
        self._moved_at = 0.0
        self._report_after = limit

    def hear(self, rank: int, message: dict[str, Any]) -> None:
        peer = self.peers[rank]
        peer.heard_at = self._now
        if "waiting" in message:
            peer.waiting = message["waiting"]
            if not peer.waiting:
                peer.moved_at = self._now
        if "ending" in message:
            peer.ending, peer.ending_at = message["ending"], self._now
        if message.get("lost") == self.rank:
            cause = f"gave up on this rank, which {message['cause']}"
            self._lose(rank, cause, "Keep every Mac awake and connected, or raise DS_MPS_WATCHDOG_TIMEOUT.")
        elif message.get("lost") in self.peers:
            self._lose(message["lost"], message["cause"], f"It was {peer} that noticed.")

    def hang_up(self, rank: int) -> None:
        """The peer's connection has closed."""
        peer = self.peers[rank]
        if peer.ending is None:
            remedy = "Look at its output; macOS kills a process that runs out of memory without a traceback."
            self._lose(rank, "was killed or crashed", remedy)
        elif peer.ending:
            self._lose(rank, f"failed with {peer.ending}", "Its output has the traceback.")
        elif peer.left_at is None:
            peer.left_at = self._now

    def advance(self, seconds: float, activity: Activity) -> None:
        """Let `seconds` pass, in which this watchdog was awake and listening."""
        self._now += seconds
        if activity != self._activity or not activity.waiting:
            self._activity, self._moved_at, self._report_after = activity, self._now, self.limit
        for peer in self._present():
            self._check_silence(peer)
        self._check_those_who_left()

    def _present(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if peer.left_at is None]

    def _check_silence(self, peer: Peer) -> None:
        allowed = self.limit if peer.heard_at is not None else max(self.limit, START_SECONDS)
        silent = self._now - (peer.heard_at or 0.0) > allowed
        if silent and peer.ending is None:
            remedy = (
                "Its Mac is asleep, its process is stopped or the link is down. Check the cable and the lid; "
                "DS_MPS_WATCHDOG_TIMEOUT sets how long to wait."
            )
            self._lose(peer.rank, f"has not answered for {allowed:g} s", remedy)
        elif silent or (peer.ending and self._now - peer.ending_at > self.limit):
            self.hang_up(peer.rank)

    def _check_those_who_left(self) -> None:
        # gloo on macOS never wakes an operation whose peer has gone, however politely it went.
        departures = [(peer.left_at, rank) for rank, peer in self.peers.items() if peer.left_at is not None]
        if not departures:
            return
        present = self._present()
        last_change = max(self._moved_at, max(departures)[0], *(peer.moved_at for peer in present))
        if self._now - last_change > self.limit * (PATIENCE_FOR_SUBGROUPS if present else 1):
            remedy = (
                "Every rank must make the same collective calls: look for an early exit, or for ranks with "
                "different numbers of batches."
            )
            self._lose(min(departures)[1], "left the job while it was still needed", remedy)

    def _lose(self, rank: int, cause: str, remedy: str) -> None:
        self.loss = self.loss or Loss(rank, cause, remedy)

    def heartbeat(self) -> dict[str, Any]:
        return {"waiting": self._activity.operation if self._moved_at < self._now else ""}

    def obituary(self) -> str:
        assert self.loss is not None
        operation = self._activity.operation
        if self._activity.waiting:
            when = f"during {operation}"
        else:
            when = f"after {operation}" if operation else "before its first collective on mps"
        peer = self.peers[self.loss.rank]
        return f"error: Rank {self.rank} stops {when}: {peer} {self.loss.cause}. {self.loss.remedy}"

    def waiting_report(self) -> str | None:
        """Whom a long wait is for: once after the limit, then each time the wait has doubled."""
        if self._now - self._moved_at < self._report_after:
            return None
        start = f"Rank {self.rank} has waited {self._report_after:g} s in {self._activity.operation}"
        answering = [peer for peer in self._present() if self._now - (peer.heard_at or 0) < self.limit / 2]
        if len(answering) < len(self._present()) or not answering:
            return None  # A verdict is probably on its way; do not call that peer alive.
        self._report_after *= 2
        if busy := [str(peer) for peer in answering if not peer.waiting]:
            return f"{start} for {' and '.join(busy)}, alive but busy. Still waiting."
        states = [
            f"{peer} is in {peer.waiting}" if peer.left_at is None else f"{peer} has left"
            for peer in self.peers.values()
        ]
        return f"{start}; {', '.join(states)}. The link is slow, or the ranks make different calls."
