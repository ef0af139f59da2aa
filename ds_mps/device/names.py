"""The ways of naming a device. A Mac has one GPU, which all its ranks share."""

from collections.abc import Callable
from typing import Any

import torch

Rename = Callable[[Any], Any]


def without_rank(device: Any) -> Any:
    """The one GPU for `1`, "mps:1" and the like, in the same form. Anything else is returned as it is."""
    if type(device) is int:
        return min(device, 0)
    if isinstance(device, str):
        return "mps" if device.startswith("mps:") and device[4:].isdecimal() and int(device[4:]) else device
    if isinstance(device, torch.device) and device.index and device.type == "mps":
        return torch.device("mps", 0)
    return device


def rename_in_node(rename: Rename, target: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments of a call in a compiled graph, where a method's `target` is its name."""
    if "device" in kwargs:
        kwargs = {**kwargs, "device": rename(kwargs["device"])}
    if target == "to" and len(args) > 1:
        args = (args[0], rename(args[1]), *args[2:])
    return args, kwargs


def rename_in_device_map(rename: Rename, device_map: Any) -> Any:
    if not isinstance(device_map, dict):
        return device_map
    return {module: rename(device) for module, device in device_map.items()}
