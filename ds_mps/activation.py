"""Turns ds_mps on. `import torch` calls `autoload` through the `torch.backends` entry point."""

import contextlib
import os

from ds_mps import settings
from ds_mps.errors import ConfigError
from ds_mps.log import warn_once

NO_DEVICE = (
    "DS_ACCELERATOR=mps is set, but this PyTorch has no mps device: that takes an Apple-silicon Mac and an "
    "arm64 Python. Unset DS_ACCELERATOR, or on Linux use the emulator: ds-mps emulate -- COMMAND"
)


def activate() -> bool:
    """Install the hooks and say whether ds_mps is on. Calling it again changes nothing.

    Only needed with `TORCH_DEVICE_BACKEND_AUTOLOAD=0`; then call it before importing DeepSpeed.
    """
    # A mistyped value leaves us on, which is the safe side; it is reported when a job starts.
    with contextlib.suppress(ConfigError):
        if settings.DISABLE.get():
            return False
    import torch

    # Not is_available(): that opens the device, which breaks every later fork.
    if not torch.backends.mps.is_built():
        if os.environ.get("DS_ACCELERATOR") == "mps":
            warn_once(NO_DEVICE)
        return False

    from ds_mps import hooks

    hooks.install()
    return True


def autoload() -> None:
    try:
        activate()
    except Exception as error:  # Anything raised here would break `import torch` for every program.
        warn_once(f"ds_mps is off, because it could not start: {error}")
