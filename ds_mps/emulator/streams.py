"""What `torch.mps.streams`, new in torch 2.15, expects of a Mac's Python bindings."""

from typing import Any

import torch


class _StreamBase(torch._C.Stream):
    def __new__(cls, stream_id: int | None = None) -> "_StreamBase":
        create: Any = super().__new__
        if stream_id is None:
            return create(cls, "mps")
        device_type = torch._C._autograd.DeviceType.MPS.value
        return create(cls, stream_id=stream_id, device_index=0, device_type=device_type)


def install() -> None:
    vars(torch._C).update(
        _MPSStreamBase=_StreamBase,
        _mps_getCurrentStream=lambda: torch._C._accelerator_getStream(0),
        _mps_setStream=torch._C._accelerator_setStream,
    )
