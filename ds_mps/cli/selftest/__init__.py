"""`ds-mps selftest`: checks, on this machine, everything that ds_mps assumes about the device."""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

from ds_mps.cli.device import describe_setup, require_device
from ds_mps.errors import DsMpsError

_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _guarded(name: str, check: Callable[[], str | None]) -> dict[str, Any]:
    started = time.perf_counter()
    try:
        problem = check()
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    return {"name": name, "problem": problem, "seconds": round(time.perf_counter() - started, 1)}


def _run_checks(ranks: int) -> list[dict[str, Any]]:
    from ds_mps.cli.selftest import checks

    return [_guarded(name, check) for name, check in checks.by_rank_count()[ranks].items()]


def _in_processes(ranks: int) -> list[dict[str, Any]]:
    """A check that crashes or hangs the GPU must not take the report with it."""
    from ds_mps.cli.local_job import run_on_ranks

    try:
        by_rank = run_on_ranks(ranks, _run_checks, ranks, seconds=_SECONDS)
    except DsMpsError as error:
        return [
            {"name": f"checks on {ranks} rank{'s' * (ranks > 1)}", "problem": str(error), "seconds": None}
        ]
    return [
        max(results, key=lambda result: bool(result["problem"])) for results in zip(*by_rank, strict=True)
    ]


def run(args: argparse.Namespace) -> int:
    require_device()
    setup = describe_setup()
    if not args.json:
        print("\n".join(f"{name}: {value}" for name, value in setup.items()), end="\n\n", flush=True)
    results = []
    for ranks in (1, 2):
        for result in _in_processes(ranks):
            results.append(result)
            if not args.json:
                problem = result["problem"]
                print(
                    f"FAIL  {result['name']}: {problem}" if problem else f"ok    {result['name']}", flush=True
                )
    failed = sum(bool(result["problem"]) for result in results)
    if args.json:
        print(json.dumps({"version": 1, "ok": not failed, "setup": setup, "checks": results}, indent=2))
    elif failed:
        print(f"\n{failed} of {len(results)} checks failed. Please paste this report into a bug report.")
    else:
        print(f"\nAll {len(results)} checks passed.")
    return 1 if failed else 0
