"""Runs a job on its hosts until every rank has ended, one has failed, or the user stops it."""

import contextlib
import dataclasses
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from ds_mps import settings
from ds_mps.host import macos
from ds_mps.launch import job_checks
from ds_mps.launch.console import Console
from ds_mps.launch.failure import Ending, to_report
from ds_mps.launch.job import Job
from ds_mps.launch.session import CLOSE_SECONDS, Events, Session, connect

# After a failure, the time that the other ranks get to report their own errors.
_SETTLE_SECONDS = 2


def launch(job: Job) -> int:
    """The job's exit code. Raises `DsMpsError` if it could not start."""
    settings.check()
    events, console = Events(), Console(job.log_folder)
    with connect(job.hosts, job.access, events) as sessions, _awake():
        link, port = job_checks.prepare(job, sessions)
        address = job.master_address or link.ends[0].address
        homes: dict[int, Session] = {}
        for node, session in enumerate(sessions):
            ranks = job.ranks_on(node, link.ends[node].name, address, port)
            homes |= {rank.number: session for rank in ranks}
            session.call(
                "start", kind=job.kind, target=job.target, ranks=list(map(dataclasses.asdict, ranks))
            )
        run = _Run(sessions, homes, events, console)
        with _signals_to(events):
            run.follow()
    code, messages = run.outcome()
    for message in messages:
        print(f"ds-mps: {message}", file=sys.stderr)
    return code


class _Run:
    def __init__(
        self, sessions: Sequence[Session], homes: dict[int, Session], events: Events, console: Console
    ) -> None:
        self._homes, self._events, self._console = homes, events, console
        self._open, self._running = set(sessions), set(homes)
        self._failed: dict[int, int] = {}
        self._interruption: tuple[int, str] | None = None
        self._stopping = False
        self._stopped: list[Ending] = []

    def follow(self) -> None:
        while self._running and not self._failed and not self._interruption:
            self._take_event(None)
        deadline = time.monotonic() + _SETTLE_SECONDS
        while self._running and not self._interruption and self._take_event(deadline):
            pass
        self._stopping = True
        # Noted now, since being stopped can itself cause a traceback.
        self._stopped = [self._ending(rank) for rank in sorted(self._running)]
        for session in self._open:
            session.hang_up()
        deadline = time.monotonic() + CLOSE_SECONDS
        while self._open and self._take_event(deadline):
            pass
        self._console.finish_line()
        for session in self._open:
            session.end(deadline)
            print(
                f"ds-mps: {session.host.name} did not confirm that its ranks have stopped.", file=sys.stderr
            )

    def _take_event(self, deadline: float | None) -> bool:
        """False once `deadline` has passed."""
        seconds = None if deadline is None else deadline - time.monotonic()
        if seconds is not None and seconds <= 0:
            return False
        try:
            session, event = self._events.get(timeout=seconds)
        except queue.Empty:
            return False
        if session is None:
            self._interrupt(128 + event["signal"], f"Stopped by {signal.Signals(event['signal']).name}.")
        elif event["event"] == "output":
            self._console.show(event["rank"], event["stream"], event["data"].encode("latin-1"))
        elif event["event"] == "exit" and not self._stopping:
            self._running.discard(event["rank"])
            if event["code"]:
                self._failed[event["rank"]] = event["code"]
        elif event["event"] == "closed":
            self._open.discard(session)
            if lost := [str(rank) for rank in sorted(self._running) if self._homes[rank] is session]:
                said = session.stderr().strip().rpartition("\n")[2]
                self._interrupt(
                    1,
                    f"Lost the connection to {session.host.name}, which ran rank {', '.join(lost)}. It may "
                    f"be asleep or unplugged. {said}".strip(),
                )
        return True

    def _interrupt(self, code: int, message: str) -> None:
        if not self._stopping and not self._interruption:
            self._interruption = code, message

    def _ending(self, rank: int) -> Ending:
        return Ending(rank, self._homes[rank].host.name, self._failed.get(rank), self._console.stderr(rank))

    def outcome(self) -> tuple[int, list[str]]:
        """The exit code, and what to tell the user."""
        code, messages = (self._interruption[0], [self._interruption[1]]) if self._interruption else (0, [])
        if not self._failed:
            return code, messages
        endings = to_report([self._ending(rank) for rank in self._failed], self._stopped)
        return endings[-1].exit_code, [*messages, *map(str, endings)]


@contextlib.contextmanager
def _awake() -> Iterator[None]:
    """The job ends with its connections, so the launching Mac must stay awake even if it runs no rank."""
    caffeinate = macos.keep_awake()
    try:
        yield
    finally:
        if caffeinate:
            caffeinate.terminate()
            caffeinate.wait()


@contextlib.contextmanager
def _signals_to(events: Events) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as restore:
        for number in numbers if threading.current_thread() is threading.main_thread() else []:
            previous = signal.signal(number, lambda number, _: events.put((None, {"signal": number})))
            restore.callback(signal.signal, number, previous)
        yield
