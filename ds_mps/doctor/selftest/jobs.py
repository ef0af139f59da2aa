"""Runs checks in other processes. One that crashes or hangs the GPU must not take the report with it."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ds_mps.doctor.selftest.checks import Check
from ds_mps.errors import DsMpsError
from ds_mps.launch import local_job

_SECONDS = 300


def _on_each_rank(checks: list[Check], folder: Path) -> None:
    """A check's file is empty while it runs. An exception ends the job, so that no peer waits in vain."""
    for index, check in enumerate(checks):
        file = folder / f"{index}-{dist.get_rank()}"
        file.touch()
        started = time.perf_counter()
        problem = check()
        file.write_text(json.dumps({"problem": problem, "seconds": round(time.perf_counter() - started, 1)}))
        dist.barrier()  # Or a peer's failure in the next check could be blamed on this one.


def _one_job(ranks: int, checks: list[Check]) -> list[dict[str, Any]]:
    """The outcomes up to the check that ended the job, if one did. Raises if no check began."""
    outcomes: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        ending = None
        try:
            local_job.run_on_ranks(ranks, _on_each_rank, checks, Path(folder), seconds=_SECONDS)
        except DsMpsError as error:
            if not any(Path(folder).iterdir()):
                raise
            ending = str(error)
        for index in range(len(checks)):
            finished = [
                json.loads(text) for file in Path(folder).glob(f"{index}-*") if (text := file.read_text())
            ]
            if len(finished) < ranks:
                return [*outcomes, {"problem": ending, "seconds": None}]
            outcomes.append(max(finished, key=lambda outcome: bool(outcome["problem"])))
    outcomes[-1]["problem"] = outcomes[-1]["problem"] or ending
    return outcomes


def run_checks(ranks: int, checks: dict[str, Check]) -> Iterator[dict[str, Any]]:
    """A result for each check. After one that ends its job, the rest run in a new job."""
    names = list(checks)
    while names:
        try:
            outcomes = _one_job(ranks, [checks[name] for name in names])
        except DsMpsError as error:
            yield {
                "name": f"checks on {ranks} rank{'s' * (ranks > 1)}",
                "problem": str(error),
                "seconds": None,
            }
            return
        for outcome in outcomes:
            yield {"name": names.pop(0), **outcome}
