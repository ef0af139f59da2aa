"""Long-lived ranks for tests. A launch costs ten seconds or more, so tests share them."""

import contextlib
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from tests.support.processes import BIN, environment, free_port, kill_tree

START_SECONDS = 400
# Once one rank has failed, the others may be waiting for it.
STRAGGLER_SECONDS = 10
# DeepSpeed never frees the groups it makes, and gloo polls for each: 900 threads keep a core busy when idle.
MOST_THREADS = 250
# A rank holds up to a gigabyte, so pools of every size at once, for each test worker, fill 24 GiB.
IDLE_SECONDS = 180


def is_emulated():
    return "ds_mps.emulator.python_side" in sys.modules


class Pool:
    """Ranks started by the real `deepspeed` launcher, with the default group up and macOS's habits."""

    def __init__(self, size):
        self.size = size
        self._folder = Path(tempfile.mkdtemp(prefix="ranks", dir="/tmp"))  # Socket paths must be short.
        self._log = self._folder / "log"
        self._links = []
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("w") as log:
            listener.bind(str(self._folder / "socket"))
            listener.listen(size)
            command = [BIN / "deepspeed", f"--num_gpus={size}", f"--master_port={free_port()}"]
            command += ["--no_local_rank", "--module", "tests.support.worker", self._folder / "socket"]
            env = environment({"DS_ACCELERATOR": "mps"})
            self._process = subprocess.Popen(
                command, env=env, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            self._read = 0
            self._accept(listener)

    def _accept(self, listener):
        deadline = time.monotonic() + START_SECONDS
        links = {}
        while len(links) < self.size:
            if wait([listener], 1):
                link = Connection(listener.accept()[0].detach())
                rank, pid = link.recv()
                links[rank] = link
                if rank == 0:
                    self._first_rank = psutil.Process(pid)
            elif self._process.poll() is not None or time.monotonic() > deadline:
                self._fail("the ranks did not start")
        self._links = [links[rank] for rank in range(self.size)]
        self.output()

    @property
    def alive(self):
        return bool(self._links)

    @property
    def crowded(self):
        with contextlib.suppress(psutil.NoSuchProcess):  # The next task will say that it died.
            return self._first_rank.num_threads() > MOST_THREADS
        return False

    def output(self):
        """What the ranks have printed since the last time."""
        text = self._log.read_bytes()[self._read :]
        self._read += len(text)
        return text.decode(errors="replace")

    def run(self, function, *args, env=None, timeout=300, **kwargs):
        """Results by rank, which must hold no mps tensors. `env` holds for this call only."""
        self.last_output = ""
        for link in self._links:
            link.send_bytes(pickle.dumps((function, args, kwargs, env or {})))
        deadline = time.monotonic() + timeout
        results, failures = {}, []
        pending = list(self._links)
        try:
            while pending and (ready := wait(pending, max(0, deadline - time.monotonic()))):
                for link in ready:
                    pending.remove(link)
                    rank = self._links.index(link)
                    try:
                        failure, results[rank] = pickle.loads(link.recv_bytes())
                    except (EOFError, OSError):
                        failure = "the process died"
                    if failure:
                        failures.append(f"rank {rank}: {failure}")
                        deadline = min(deadline, time.monotonic() + STRAGGLER_SECONDS)
        except BaseException:
            self.close(gently=False)
            raise
        failures += [f"rank {self._links.index(link)}: no answer in time" for link in pending]
        if failures:
            self._fail("\n".join(failures))
        self.last_output = self.output()
        return [results[rank] for rank in range(self.size)]

    def _fail(self, message):
        output = self.output()
        self.close(gently=False)
        raise AssertionError(f"{message}\n--- output of the ranks ---\n{output[-4000:]}")

    def close(self, gently=True):
        for link in self._links:
            link.close()
        self._links = []
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(120 if gently else 0)
        code, output = self._process.poll(), self.output()
        if code is None:
            kill_tree(self._process.pid)
            self._process.wait(30)
        shutil.rmtree(self._folder, ignore_errors=True)
        assert code == 0 or not gently, f"{self.size} ranks did not exit cleanly ({code}):\n{output[-4000:]}"


class Pools:
    def __init__(self):
        self._pools = {}
        self._last_used = {}

    def get(self, size):
        if size not in self._pools or not self._pools[size].alive:
            self._pools[size] = Pool(size)
        self._last_used[size] = time.monotonic()
        return self._pools[size]

    def retire_crowded_and_idle(self):
        for size, pool in self._pools.items():
            if pool.alive and (pool.crowded or time.monotonic() - self._last_used[size] > IDLE_SECONDS):
                pool.close()

    def close(self):
        with contextlib.ExitStack() as closing:
            for pool in self._pools.values():
                if pool.alive:
                    closing.callback(pool.close)
