"""The device module that DeviceMesh and FSDP2 get for "mps", in the shape of `torch.cuda`.

It has one queue even where `torch.mps` has streams, since collectives wait on the host anyway. DTensor
takes `set_rng_state` as the sign that it can give each shard its own random numbers: see `sharded_random`.
"""

from torch.mps import device_count, get_rng_state, is_available, set_rng_state, synchronize

from ds_mps.device.streams import Event, Stream, current_stream, stream

__all__ = [
    "Event",
    "Stream",
    "current_stream",
    "device_count",
    "get_rng_state",
    "is_available",
    "set_rng_state",
    "stream",
    "synchronize",
]


def is_initialized() -> bool:
    return True


def current_device() -> int:
    return 0


def set_device(device: object) -> None:
    pass
