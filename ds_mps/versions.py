"""The releases that the tests have passed on. pyproject.toml holds the oldest of each library."""

import re
import sys

from ds_mps.log import notice_once

NEWEST_TESTED = {"torch": (2, 16), "deepspeed": (0, 20), "accelerate": (1, 16)}
# pip only warns when a later install takes DeepSpeed below our bound.
OLDEST_DEEPSPEED = (0, 20, 3)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def deepspeed_problem(version: str) -> tuple[str, str] | None:
    """Why this release must not be used, and what to do about it."""
    if _release(version) >= OLDEST_DEEPSPEED:
        return None
    oldest = ".".join(map(str, OLDEST_DEEPSPEED))
    return (
        f"DeepSpeed {version} is installed, and ds_mps needs {oldest} or later. Earlier releases can train "
        "wrongly with no error: 0.19.9 reuses old gradients under ZeRO-3 and under CPU offload.",
        f"Upgrade with: pip install 'deepspeed>={oldest}'",
    )


def notice_untested() -> None:
    """One line for those in use that are newer. They may well work, so they are not refused."""
    newer = []
    for name, tested in NEWEST_TESTED.items():
        version = str(getattr(sys.modules.get(name), "__version__", ""))
        if _release(version)[:2] > tested:
            newer.append(f"{name} {version} (tested up to {tested[0]}.{tested[1]})")
    if newer:
        notice_once(
            f"Newer than ds_mps was tested with: {', '.join(newer)}. Check it with `ds-mps selftest`."
        )
