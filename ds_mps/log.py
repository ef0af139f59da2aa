"""What ds_mps tells the user: single lines on stderr, through the `ds_mps` logger."""

import logging
import os
import sys

logger = logging.getLogger("ds_mps")
_said: set[str] = set()


class _Stderr(logging.Handler):
    # Looks stderr up for each line, since progress bars and notebooks replace it.
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        sys.stderr.write(f"[ds_mps] {label}{record.getMessage()}\n")
        sys.stderr.flush()


logger.addHandler(_Stderr())
logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def _is_new(key: str) -> bool:
    new = key not in _said
    _said.add(key)
    return new


def notice_once(message: str, *, key: str | None = None, rank: int | None = None) -> None:
    """Say something that holds for the whole job: once, and on rank 0 only."""
    first = os.environ.get("RANK", "0") == "0" if rank is None else rank == 0
    if _is_new(key or message) and first:
        logger.info(message)


def warn_once(message: str, *, key: str | None = None) -> None:
    """Warn once in each process, since the cause may hold for this rank alone."""
    if _is_new(key or message):
        logger.warning(message)
