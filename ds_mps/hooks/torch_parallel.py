"""DistributedDataParallel, DeviceMesh and FSDP2 on a GPU that the local ranks share."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ds_mps.patching import on_import, patch


@patch(
    "torch.nn.parallel.distributed:DistributedDataParallel.__init__",
    why="Scripts pass device_ids=[local_rank], but every local rank is on mps:0.",
    remove_when="DDP maps local ranks to the one mps device.",
)
def ddp_on_the_one_device(
    original: Callable[..., None],
    self: Any,
    module: Any,
    device_ids: Any = None,
    output_device: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    if device_ids and len(device_ids) == 1 and any(parameter.is_mps for parameter in module.parameters()):
        device_ids, output_device = [0], 0
    original(self, module, device_ids, output_device, *args, **kwargs)


@patch(
    "torch.distributed.device_mesh:_get_device_handle",
    why="DeviceMesh and FSDP2 need CUDA's stream functions, which torch.mps lacks or cannot mix with events.",
    remove_when="FSDP2 supports mps.",
)
def mesh_device_handle(original: Callable[..., Any], device_type: str = "cuda") -> Any:
    if device_type != "mps":
        return original(device_type)
    from ds_mps.device import cuda_shaped

    return cuda_shaped


@on_import(
    "torch.distributed.fsdp._fully_shard._fsdp_collectives",
    why="FSDP2 registers its copy operators for every device but mps.",
    remove_when="torch 2.16 is the oldest supported.",
)
def fsdp_copy_kernels(module: ModuleType) -> None:
    import torch

    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in ("all_gather_copy_in", "split_with_sizes_copy", "chunk_cat"):
        # The CPU's kernels are plain torch calls. Later versions register them for every device.
        if has_kernel(f"fsdp::{name}", "CPU") and not has_kernel(f"fsdp::{name}", "MPS"):
            kernel = torch.library.get_kernel(f"fsdp::{name}", "CPU")
            module.lib.impl(name, kernel.call_boxed, "MPS", with_keyset=True)
