"""Counts the bytes that operators have allocated and nothing has freed yet.

torch's own MemTracker is private, and has no way to account for layers that were skipped.
"""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# About twenty seconds. Transformers take a few thousand; a loop over the tokens can take millions.
_MOST_OPERATORS = 60_000


class LiveBytes(TorchDispatchMode):
    """Weights' gradients are counted apart, since a step's later micro-batches find them allocated."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.gradients = self.peak = self.peak_with_gradients = 0
        self._storages: set[int] = set()
        self._operators = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "prim" or func.is_view or func._schema.is_mutable:
            return result
        self._operators += 1
        if self._operators > _MOST_OPERATORS:
            raise RuntimeError(f"a step takes more than {_MOST_OPERATORS:,} operators")
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self._allocated(tensor.untyped_storage())
        return result

    def take_gradient(self, weight: torch.Tensor) -> None:
        self.gradients += weight.nbytes
        weight.grad = None

    def _allocated(self, storage: torch.UntypedStorage) -> None:
        if id(storage) in self._storages:
            return
        self._storages.add(id(storage))
        weakref.finalize(storage, self._freed, id(storage), storage.nbytes())
        self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)
        self.peak_with_gradients = max(self.peak_with_gradients, self.live + self.gradients)

    def _freed(self, identity: int, size: int) -> None:
        self._storages.remove(identity)
        self.live -= size
