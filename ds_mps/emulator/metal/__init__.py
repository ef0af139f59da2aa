"""`torch.mps.compile_shader` for the emulator: g++ compiles the Metal source itself, and the CPU runs it."""

import ctypes
import functools
from pathlib import Path

from ds_mps.emulator.build import CompileError, compile_library
from ds_mps.emulator.metal.binding import Kernel
from ds_mps.emulator.metal.translate import FLAGS, to_cpp
from ds_mps.kernels.signature import parse_kernels


class ShaderLibrary:
    """Has each kernel as an attribute."""

    def __init__(self, kernels: dict[str, Kernel]) -> None:
        vars(self).update(kernels)

    def __getattr__(self, name: str) -> Kernel:
        # Not an AttributeError: on a Mac, hasattr raises too.
        raise RuntimeError(f"Failed to create function state object for: {name}")


@functools.cache
def _load_threadgroups() -> None:
    source = Path(__file__).with_name("threadgroup.cpp").read_text()
    # A fortified longjmp refuses to land on another stack.
    ctypes.CDLL(str(compile_library(source, ("-O2", "-U_FORTIFY_SOURCE"))), ctypes.RTLD_GLOBAL)


def compile_shader(source: str) -> ShaderLibrary:
    if not source.isascii():
        raise SyntaxError("a Metal source must be ASCII, comments included")
    signatures = parse_kernels(source)
    _load_threadgroups()
    try:
        native = ctypes.CDLL(str(compile_library(to_cpp(source, signatures), FLAGS)))
    except CompileError as error:
        raise SyntaxError(
            f"The mps emulator, which runs a subset of Metal, cannot compile this:\n{error}"
        ) from None
    kernels = {}
    for name, parameters in signatures.items():
        buffers = max((p.buffer + 1 for p in parameters if p.buffer is not None), default=0)
        kernels[name] = Kernel(getattr(native, f"shim_run_{name}"), buffers)
    return ShaderLibrary(kernels)
