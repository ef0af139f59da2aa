"""The first FSDP, which Accelerate still chooses by default."""

from collections.abc import Callable
from typing import Any

from ds_mps.patching import patch


@patch(
    "torch.distributed.fsdp._common_utils:_FSDPDeviceHandle.from_device",
    why="FSDP version 1 needs CUDA's stream functions, which torch.mps lacks.",
    remove_when="Accelerate drops FSDP version 1.",
)
def fsdp1_device_handle(original: Callable[..., Any], cls: Any, device: Any) -> Any:
    if device.type != "mps":
        return original(cls, device)
    from ds_mps.device import cuda_shaped

    return cuda_shaped
