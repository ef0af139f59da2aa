"""Declares the same groups for each of Lightning's packages."""

from ds_mps.compat.lightning import devices, launching, random_state, strategies
from ds_mps.compat.lightning.packages import PACKAGES

for _package in PACKAGES:
    _parallel = _package.group("strategies", "Lightning's parallel strategies")
    devices.declare(_parallel, _package)
    launching.declare(_parallel, _package)
    strategies.declare(_parallel, _package)
    random_state.declare(_package.group("resume", "exact resuming"), _package)
