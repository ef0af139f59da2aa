"""The device module that DeviceMesh and FSDP2 get for "mps", in the shape of `torch.cuda`.

It has one queue even where `torch.mps` has streams, since collectives wait on the host anyway. It has no
`set_rng_state`: DTensor would take the state for CUDA's, and without it does as on the CPU.
"""

from torch.mps import device_count, is_available, synchronize

from ds_mps.device.streams import Event, Stream, current_stream, stream

__all__ = ["Event", "Stream", "current_stream", "device_count", "is_available", "stream", "synchronize"]


def is_initialized() -> bool:
    return True


def current_device() -> int:
    return 0


def set_device(device: object) -> None:
    pass
