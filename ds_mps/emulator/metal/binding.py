"""Binds Python arguments to a kernel's buffers by torch's rules: by position, as raw bytes, unconverted."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import torch

from ds_mps.emulator import controls, handles

_MAX_BUFFERS = 31
_INTEGER_CASTS = {"int32": "i", "int16": "h", "int8": "b", "uint8": "B"}
_Extent = int | Sequence[int] | None


class Kernel:
    max_threads_per_threadgroup = 1024
    thread_execution_width = 32
    static_thread_group_memory_length = 0

    def __init__(self, entry: Any, buffers: int) -> None:
        self._entry, self._buffers = entry, buffers
        entry.restype = ctypes.c_bool

    def __call__(
        self,
        *args: Any,
        threads: _Extent = None,
        group_size: _Extent = None,
        arg_casts: str | dict[int, str] | None = None,
    ) -> None:
        # A Mac does not count the arguments: it runs the kernel on whatever was bound before.
        if not self._buffers <= len(args) <= _MAX_BUFFERS:
            raise RuntimeError(f"mps emulator: the kernel has {self._buffers} buffers, but got {len(args)}")
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if threads is None and not tensors:
            raise RuntimeError("Can't infer the number of threads: pass threads=, or a tensor argument")
        grid = _extent(tensors[0].numel() if threads is None else threads, "threads")
        group = self._group(grid, group_size)
        casts = arg_casts if isinstance(arg_casts, dict) else dict.fromkeys(range(len(args)), arg_casts)
        bound = [_bind(arg, casts.get(position)) for position, arg in enumerate(args)]
        controls.record_launch(tensors)
        addresses = (ctypes.c_void_p * len(bound))(*(ctypes.cast(each, ctypes.c_void_p) for each in bound))
        extents = ((ctypes.c_uint * 3)(*[*sizes, 1, 1][:3]) for sizes in (grid, group))
        if not self._entry(addresses, *extents):
            raise RuntimeError(
                "mps emulator: threads that work together need a grid of one dimension, and all must reach "
                "each barrier and SIMD function"
            )

    def _group(self, grid: list[int], group_size: _Extent) -> list[int]:
        if group_size is None:
            return [min(grid[0], self.max_threads_per_threadgroup)]
        group = _extent(group_size, "group_size")
        if len(group) != len(grid):
            raise RuntimeError("threads and group_size must have the same number of dimensions")
        if torch.Size(group).numel() > self.max_threads_per_threadgroup:
            raise RuntimeError(f"group_size {group} exceeds {self.max_threads_per_threadgroup} threads")
        return group


def _extent(value: int | Sequence[int], name: str) -> list[int]:
    sizes = [value] if isinstance(value, int) else list(value)
    if not 1 <= len(sizes) <= 3 or not all(0 < size < 2**32 for size in sizes):
        raise RuntimeError(
            f"mps emulator: {name} must be one to three sizes from 1 to 2**32 - 1, not {value}"
        )
    return sizes


def _bind(argument: Any, cast: str | None) -> Any:
    if not isinstance(argument, torch.Tensor):
        data = _pack(argument if isinstance(argument, list | tuple) else [argument], cast)
    elif argument.is_mps:
        return ctypes.c_void_p(handles.tensor_address(argument))
    elif argument.dim() == 0 and argument.dtype != torch.float64:
        # torch 2.13 reads the start of the storage, whatever the tensor's offset.
        data = ctypes.string_at(argument.untyped_storage().data_ptr(), argument.element_size())
    else:
        raise RuntimeError("Passed CPU tensor to MPS op")
    # A kernel that declares a wider type than it was given reads these bytes, and so gets nonsense.
    return ctypes.create_string_buffer(data + b"\x7f" * 8)


def _pack(values: Sequence[Any], cast: str | None) -> bytes:
    if not values or not isinstance(values[0], int | float):
        raise RuntimeError(f"Unsupported argument type: {values!r}")
    if isinstance(values[0], float) and cast in (None, "fp16", "bf16"):
        dtype = {None: torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[cast]
        if dtype == torch.float32:
            return bytes((ctypes.c_float * len(values))(*values))
        return bytes(torch.tensor(values, dtype=dtype, device="cpu").view(torch.uint8).tolist())
    if isinstance(values[0], int) and (cast is None or cast in _INTEGER_CASTS):
        return struct.pack(f"{len(values)}{_INTEGER_CASTS[cast] if cast else 'q'}", *values)
    raise RuntimeError(f"Unsupported cast {cast!r} for {type(values[0]).__name__} argument")
