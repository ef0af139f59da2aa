"""What a row of the matrix is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Site(NamedTuple):
    """Where a case runs. The launcher "cpu" is torchrun with DeepSpeed's CPU accelerator and no ds_mps."""

    launcher: str
    ranks: int

    def __str__(self):
        return f"{self.launcher}{self.ranks}"


@dataclass(frozen=True)
class Feature:
    """One row of the support table."""

    name: str
    title: str
    check: Callable
    settings: dict = field(default_factory=dict)
    refused_because: str = ""
    # The failure, as a regular expression, that both mps and DeepSpeed's CPU accelerator must give.
    upstream_failure: str = ""


@dataclass(frozen=True)
class Case:
    feature: Feature
    # The check runs at each site in turn, with `leg` counting them and `folder` shared among them.
    route: tuple[Site, ...]
    stage: int
    dtype: str
    zero_copy: bool
    slow: bool
    leg: int = 0
    folder: Path | None = None

    @property
    def name(self):
        staging = "view" if self.zero_copy else "copy"
        return f"{self.feature.name}-{'+'.join(map(str, self.route))}-zero{self.stage}-{self.dtype}-{staging}"


class Outcome(NamedTuple):
    """What one rank saw. `faults` are the emulator's counts, and are empty on a real device."""

    failure: str = ""
    faults: dict = {}  # noqa: RUF012 (a field's default, never changed)
    remark: str = ""
