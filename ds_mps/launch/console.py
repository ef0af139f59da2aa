"""Shows the ranks' output, each line under its rank's prefix, and keeps the end of their stderr."""

import collections
import contextlib
import os
import re
import time
from pathlib import Path

from ds_mps.errors import ConfigError

_KEPT_BYTES = 2**15
_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class Console:
    """With `log_folder`, each rank's output goes to a file there instead, as in DeepSpeed's launcher."""

    def __init__(self, log_folder: str | None = None) -> None:
        self._stderr: dict[int, bytes] = collections.defaultdict(bytes)
        self._unfinished: tuple[int, str] | None = None
        self._at_line_start = True
        self._logs = None if log_folder is None else Path(log_folder, time.strftime("%Y%m%d%H%M%S"))
        if self._logs:
            try:
                self._logs.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ConfigError(f"Cannot make the log folder {log_folder}: {error.strerror}.") from None

    def show(self, rank: int, stream: str, data: bytes) -> None:
        if stream == "stderr":
            self._stderr[rank] = (self._stderr[rank] + data)[-_KEPT_BYTES:]
        if self._logs:
            with open(f"{self._logs}_rank{rank}.log", "ab") as log:
                log.write(data)
            return
        prefix = f"[rank {rank}] ".encode()
        # A progress bar redraws its line after a carriage return, so the prefix follows those too.
        text = re.sub(rb"(\r\n|\n|\r)(?=[^\r])", rb"\1" + prefix, data)
        if self._unfinished != (rank, stream):
            self.finish_line()
        if self._at_line_start and not data.startswith(b"\r"):
            text = prefix + text
        _write(stream, text)
        self._unfinished = None if data.endswith(b"\n") else (rank, stream)
        self._at_line_start = data.endswith((b"\n", b"\r"))

    def finish_line(self) -> None:
        if self._unfinished:
            _write(self._unfinished[1], b"\n")
        self._unfinished, self._at_line_start = None, True

    def stderr(self, rank: int) -> str:
        return self._stderr[rank].decode(errors="replace")


def _write(stream: str, data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):  # The end of a `| head` or `| tee` need not end the training.
        while data:
            data = data[os.write(_DESCRIPTORS[stream], data) :]
