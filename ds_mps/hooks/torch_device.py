"""What libraries expect of a device module, and `torch.mps` lacks."""

import contextlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ds_mps.patching import on_import, patch, supply

_UNTIL = "torch.mps has it."
_libraries: list[Any] = []


@supply(
    "torch.mps:_initialized",
    why="Without it, activation checkpointing redraws dropout and gradients are silently wrong.",
    remove_when=_UNTIL,
    required=True,
)
def checkpoint_saves_rng() -> bool:
    return True


@supply(
    "torch.mps:device",
    why="Checkpointing enters it to restore random state.",
    remove_when=_UNTIL,
    required=True,
)
def device_context() -> Callable[..., contextlib.AbstractContextManager[None]]:
    return lambda device=None: contextlib.nullcontext()


@supply("torch.mps:set_device", why="Scripts select their local rank's device.", remove_when=_UNTIL)
def set_device() -> Callable[[object], None]:
    return lambda device: None


@supply("torch.mps:current_device", why="Libraries ask which device is selected.", remove_when=_UNTIL)
def current_device() -> Callable[[], int]:
    return lambda: 0


@supply("torch.mps:is_initialized", why="Libraries ask before they select a device.", remove_when=_UNTIL)
def is_initialized() -> Callable[[], bool]:
    return lambda: True


@on_import(
    "torch.mps",
    why="Each process may allocate more than the Mac has, so ranks that share one get it killed.",
    remove_when="torch divides the limit among processes.",
)
def share_memory_limit(module: ModuleType) -> None:
    if "LOCAL_RANK" in os.environ or "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        from ds_mps.device import memory

        memory.share_allocation_limit()


@on_import(
    "torch.mps",
    why="ZeRO-3 calls record_stream, which has no mps kernel before torch 2.15.",
    remove_when="torch 2.15 is the oldest supported.",
)
def record_stream_kernel(module: ModuleType) -> None:
    import torch

    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::record_stream", "MPS"):
        # Those versions have one queue, so there is nothing to record. torch.library.Library would
        # look up its caller's source file, which takes longer than all the rest of activation.
        library = torch._C._dispatch_library("IMPL", "aten", "")
        library.impl("record_stream", torch.DispatchKey.MPS, lambda tensor, stream: None)
        _libraries.append(library)


@patch(
    "torch.storage:UntypedStorage.resize_",
    why="FSDP frees and restores parameters by resizing storage, which mps refuses.",
    remove_when="UntypedStorage.resize_ handles mps.",
)
def resize_storage(original: Callable[..., Any], storage: Any, nbytes: int) -> Any:
    if storage.device.type != "mps":
        return original(storage, nbytes)
    from ds_mps.comm import groups
    from ds_mps.device.storage import resize_

    groups.release(storage)
    resize_(storage, nbytes)
    return storage
