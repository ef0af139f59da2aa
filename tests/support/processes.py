"""Start real processes for tests: always with a timeout, and leaving nothing behind."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def environment(changes=None):
    """This process's environment with `changes` (None removes a name), able to import `tests`."""
    env = dict(os.environ)
    env["PATH"] = os.pathsep.join([str(BIN), env["PATH"]])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
    env.setdefault("OMP_NUM_THREADS", "1")
    env.update(changes or {})
    return {name: str(value) for name, value in env.items() if value is not None}


def kill_tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def run(command, *, env=None, cwd=None, timeout=600, check=True):
    """Run to the end. The result's `stdout` holds stderr too."""
    command = [str(part) for part in command]
    process = subprocess.Popen(
        command,
        env=environment(env),
        cwd=cwd,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        kill_tree(process.pid)
        output, _ = process.communicate(timeout=30)
        raise AssertionError(f"{command} still ran after {timeout} s:\n{output[-8000:]}") from None
    except BaseException:
        kill_tree(process.pid)
        raise
    assert not check or process.returncode == 0, f"{command} exited {process.returncode}:\n{output[-8000:]}"
    return subprocess.CompletedProcess(command, process.returncode, output)


def python(code, **options):
    return run([sys.executable, "-c", code], **options)
