"""The newest minor releases that the tests have passed on. pyproject.toml holds the oldest."""

import re
import sys

from ds_mps.log import notice_once

NEWEST_TESTED = {"torch": (2, 16), "deepspeed": (0, 20), "accelerate": (1, 16)}


def notice_untested() -> None:
    """One line for those in use that are newer. They may well work, so they are not refused."""
    newer = []
    for name, tested in NEWEST_TESTED.items():
        version = str(getattr(sys.modules.get(name), "__version__", ""))
        if tuple(map(int, re.findall(r"\d+", version)[:2])) > tested:
            newer.append(f"{name} {version} (tested up to {tested[0]}.{tested[1]})")
    if newer:
        notice_once(
            f"Newer than ds_mps was tested with: {', '.join(newer)}. Check it with `ds-mps selftest`."
        )
