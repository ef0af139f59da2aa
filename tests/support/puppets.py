"""Ranks for watchdog tests that run whatever Python line they are sent. Without torch, they cost little.

`wait_in(operation)` blocks as gloo does on macOS: no closed socket wakes it.
"""

import atexit
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from ds_mps.comm import activity
from ds_mps.watchdog import rank as watchdog
from tests.support.processes import environment


class FolderStore:
    """The part of torch's Store that the watchdog uses."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def _path(self, key):
        return self._folder / key.replace("/", "-")

    def set(self, key, value):
        draft = self._folder / f"draft{os.getpid()}"
        draft.write_text(value)
        draft.replace(self._path(key))

    def get(self, key):
        return self._path(key).read_text()

    def check(self, keys):
        return all(self._path(key).exists() for key in keys)

    def add(self, key, amount):
        total = amount + (int(self.get(key)) if self.check([key]) else 0)
        self.set(key, str(total))
        return total


def wait_in(operation, seconds=600):
    for listener in activity.listeners:
        listener(operation, True)
    time.sleep(seconds)
    for listener in activity.listeners:
        listener(operation, False)


def hold_gil(seconds):
    ctypes.PyDLL(None).sleep(int(seconds))


class Process:
    """A rank that leads its own process group, with its output in a file."""

    def __init__(self, command, log, env):
        self._log = log
        with log.open("w") as output:
            self.popen = subprocess.Popen(
                [str(part) for part in command],
                env=environment(env),
                text=True,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def do(self, line):
        self.popen.stdin.write(line + "\n")
        self.popen.stdin.flush()

    def expect(self, text, seconds=60):
        deadline = time.monotonic() + seconds
        while text not in self.output:
            assert time.monotonic() < deadline, f"no {text!r} in:\n{self.output}"
            assert self.popen.poll() is None or text in self.output, f"exited with:\n{self.output}"
            time.sleep(0.05)

    def finish(self, seconds=60):
        self.popen.stdin.close()
        return self.exit_code(seconds)

    def exit_code(self, seconds=60):
        try:
            return self.popen.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {seconds} s:\n{self.output}") from None

    def signal_group(self, number):
        os.killpg(self.popen.pid, number)

    def watchdog(self):
        (child,) = psutil.Process(self.popen.pid).children()
        return child

    def end(self):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            self.signal_group(signal.SIGKILL)
        self.popen.wait(60)
        with contextlib.suppress(BrokenPipeError):
            self.popen.stdin.close()


@contextlib.contextmanager
def started(command, folder, limits, network=None, env=None, seconds=60):
    """One process of `command` for each of `limits`, each of which has printed "ready"."""
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank, limit in enumerate(limits):
            own = {"RANK": rank, "WORLD_SIZE": len(limits), "DS_MPS_WATCHDOG_TIMEOUT": limit, **(env or {})}
            if network:
                own["GLOO_SOCKET_IFNAME"] = network.links[0].interface
            placed = network.hosts[rank].command(*command) if network else command
            ranks.append(Process(placed, folder / f"rank{rank}.log", own))
            cleanup.callback(ranks[-1].end)
        for process in ranks:
            process.expect("ready", seconds)
        yield ranks


def puppets(folder, limits, network=None):
    return started([sys.executable, "-m", __name__, folder], folder, limits, network)


def join():
    watchdog.start(FolderStore(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


if __name__ == "__main__":
    atexit.register(watchdog.at_exit)
    os.register_at_fork(after_in_child=watchdog.disown)
    join()
    print("ready", flush=True)
    for line in sys.stdin:
        exec(line)
        sys.stdout.flush()
