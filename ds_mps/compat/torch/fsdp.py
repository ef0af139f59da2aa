"""DeviceMesh, and both versions of FSDP."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ds_mps.patching import Group, entry_points
from ds_mps.patching.entry_points import EntryPoint

MESH = Group(
    "device-mesh",
    "DeviceMesh, tensor parallelism and FSDP2",
    needed_by=EntryPoint("torch.distributed.device_mesh:DeviceMesh.__init__", afterwards=True),
    when=lambda mesh: mesh.device_type == "mps",
)
FSDP2_COPIES = Group("fsdp2-copies", "FSDP2", needed_by=entry_points.FSDP2)
FSDP1 = Group(
    "fsdp1",
    "FSDP version 1",
    needed_by=entry_points.FSDP1,
)


@MESH.patch(
    "torch.distributed.device_mesh:_get_device_handle",
    why="DeviceMesh and FSDP2 need CUDA's stream functions, which torch.mps lacks or cannot mix with events.",
    remove_when="FSDP2 supports mps.",
)
def mesh_device_handle(original: Callable[..., Any], device_type: str = "cuda") -> Any:
    if device_type != "mps":
        return original(device_type)
    from ds_mps.device import cuda_shaped

    return cuda_shaped


@FSDP2_COPIES.on_import(
    "torch.distributed.fsdp._fully_shard._fsdp_collectives",
    why="FSDP2 registers its copy operators for every device but mps.",
    remove_when="torch 2.16 is the oldest supported.",
    uses=["lib", "torch._C:_dispatch_has_kernel_for_dispatch_key"],
)
def fsdp_copy_kernels(module: ModuleType) -> None:
    import torch

    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in ("all_gather_copy_in", "split_with_sizes_copy", "chunk_cat"):
        # The CPU's kernels are plain torch calls. Later versions register them for every device.
        if has_kernel(f"fsdp::{name}", "CPU") and not has_kernel(f"fsdp::{name}", "MPS"):
            kernel = torch.library.get_kernel(f"fsdp::{name}", "CPU")
            module.lib.impl(name, kernel.call_boxed, "MPS", with_keyset=True)


@FSDP1.patch(
    "torch.distributed.fsdp._common_utils:_FSDPDeviceHandle.from_device",
    why="FSDP version 1 needs CUDA's stream functions, which torch.mps lacks.",
    remove_when="Accelerate drops FSDP version 1.",
)
def fsdp1_device_handle(original: Callable[..., Any], cls: Any, device: Any) -> Any:
    if device.type != "mps":
        return original(cls, device)
    from ds_mps.device import cuda_shaped

    return cuda_shaped
