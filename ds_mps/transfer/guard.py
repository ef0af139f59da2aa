"""Sends other code's copies between the host and the device through `safe_copy_`, while asked to.

`to`, `cpu`, `copy_`, indexed assignment and `torch.save` all end in `aten::copy_`, on whichever thread, so
one kernel for that operator covers them. It costs a Python call for each copy within the device too, so
it is registered only inside `guarded_copies` and for those that called `guard_copies_for`.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ds_mps.transfer.copy import safe_copy_


class _ThisThread(threading.local):
    in_safe_copy = False


_thread = _ThisThread()
_lock = threading.RLock()
# An owner's death does not remove the kernel by itself: the collector can run in the middle of a copy.
_owners: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_open_blocks = 0
_library: torch.library.Library | None = None


@contextlib.contextmanager
def guarded_copies() -> Iterator[None]:
    """Make every copy between host and device safe and blocking, until the block ends."""
    _update(blocks=1)
    try:
        yield
    finally:
        _update(blocks=-1)


def guard_copies_for(owner: object, needed: bool = True) -> None:
    """Guard copies for as long as `owner` lives, or until a call says that it no longer needs this."""
    if needed:
        _owners[id(owner)] = owner
    else:
        _owners.pop(id(owner), None)
    _update()


def copies_are_guarded() -> bool:
    return _library is not None


def _update(blocks: int = 0) -> None:
    global _library, _open_blocks
    with _lock:
        _open_blocks += blocks
        wanted = bool(_open_blocks or _owners)
        if wanted and _library is None:
            _library = _register()
        elif not wanted and _library is not None:
            _library._destroy()
            _library = None


def _register() -> torch.library.Library:
    torchs_kernel: Any = torch.library.get_kernel("aten::copy_", "MPS")

    def copy_(
        keys: torch.DispatchKeySet, destination: torch.Tensor, source: Any, non_blocking: bool = False
    ) -> torch.Tensor:
        if not isinstance(source, torch.Tensor):  # `tensor.copy_(2.5)` reaches Python as a number.
            exact = torch.float64 if isinstance(source, float) else None
            source = torch.tensor(source, dtype=exact, device="cpu").to(destination.dtype)
        if _thread.in_safe_copy or not (destination.is_cpu or source.is_cpu) or source._is_zerotensor():
            return torchs_kernel.call_boxed(keys, destination, source, non_blocking)
        _thread.in_safe_copy = True
        try:
            safe_copy_(destination, source)
        finally:
            _thread.in_safe_copy = False
        return destination

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("copy_", copy_, "MPS", with_keyset=True, allow_override=True)
    return library
