"""Compiles the emulator's C++ once and keeps the result in the user's cache."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from ds_mps.errors import DsMpsError


class CompileError(DsMpsError):
    """The compiler rejected the source. The message holds its output."""


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """The cache's file `name`. If it is missing, one process writes it with `make(path)`."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds_mps"
    path = folder / name
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                partial = folder / f"{name}.partial"
                make(partial)
                partial.rename(path)
    return path


def compile_library(source: str, flags: Sequence[str] = (), *, key: str | None = None) -> Path:
    """A shared library built from `source`. `key` stands for the flags in the cache's hash."""

    def build(output: Path) -> None:
        compiler = shlex.split(os.environ.get("CXX") or "g++")
        if not shutil.which(compiler[0]):
            raise DsMpsError(
                f"The emulator needs a C++20 compiler, but {compiler[0]} was not found: "
                "install g++ (Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++)."
            )
        command = [*compiler, "-std=c++20", "-shared", "-fPIC", "-x", "c++", "-", "-o", str(output), *flags]
        result = subprocess.run(command, input=source, text=True, capture_output=True, timeout=1800)
        if result.returncode:
            raise CompileError(result.stderr[:6000])

    digest = hashlib.sha256(repr((source, key or list(flags))).encode()).hexdigest()
    return cached(f"{digest[:24]}.so", build)
