"""Our kernel for `aten::copy_` on mps.

`to`, `cpu`, `copy_`, indexed assignment, `torch.save` and torch's C++ all end in that operator, so one
kernel covers them. The dispatcher cannot tell a copy within the device from one that crosses to the host,
so both come here; copies on the CPU never do.
"""

import functools
from typing import Any

import torch

from ds_mps.device import dispatcher, first_use


@functools.cache
def install() -> None:
    dispatcher.override("copy_", _kernel)


def _kernel(torchs: dispatcher.Kernel) -> dispatcher.Kernel:
    def copy_(keys: Any, destination: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
        if not first_use.has_happened:
            first_use.announce()
        if not isinstance(source, torch.Tensor):  # `tensor.copy_(2.5)` reaches Python as a number.
            exact = torch.float64 if isinstance(source, float) else None
            source = torch.tensor(source, dtype=exact, device="cpu").to(destination.dtype)
        if (destination.is_cpu or source.is_cpu) and _crossings().copy_(destination, source, non_blocking):
            return destination
        return torchs(keys, destination, source, non_blocking)

    return copy_


@functools.cache
def _crossings() -> Any:
    from ds_mps.transfer import crossings  # Not during `import torch`.

    return crossings
