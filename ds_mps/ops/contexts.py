"""The ambient state that a hand-made backward pass must control."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if autocast_dtype(device) is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def device_random_state(device: torch.device) -> Tensor:
    """A CPU tensor. Reading it does not wait for the GPU."""
    return _generator_module(device).get_rng_state()


@contextlib.contextmanager
def random_state(device: torch.device, state: Tensor) -> Iterator[None]:
    """Draw from `state`, and afterwards go on as if nothing had been drawn."""
    module = _generator_module(device)
    before = module.get_rng_state()
    module.set_rng_state(state)
    try:
        yield
    finally:
        module.set_rng_state(before)


def _generator_module(device: torch.device) -> Any:
    return torch if device.type == "cpu" else torch.get_device_module(device)


def is_in_selective_checkpoint() -> bool:
    modes = (_CachingTorchDispatchMode, _CachedTorchDispatchMode)
    return any(isinstance(mode, modes) for mode in _get_current_dispatch_mode_stack())
