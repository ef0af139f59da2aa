"""Launches Metal kernels. torch checks no argument, so each is checked here against the kernel's source."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_mps.errors import DsMpsError
from ds_mps.kernels.signature import Parameter, parse_kernels

# Metal's thread index has 32 bits. Half of that range leaves kernels room to add to an index.
MAX_THREADS = 2**31
METAL_TYPES = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "bfloat",
    torch.int64: "long",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "char",
    torch.uint8: "uchar",
    torch.bool: "bool",
}
# torch binds a Python float as 32 bits and an int as 64, whatever the kernel declares.
_SCALARS: dict[str, Any] = {"float": float, "long": operator.index}


class Sized(NamedTuple):
    """A tensor of which the kernel uses `length` elements, where that is not one for each thread."""

    tensor: Tensor
    length: int


class Shader:
    """A Metal source, compiled with the macro `VALUE_T` standing for `dtype`."""

    launches = 0  # of all shaders in this process

    def __init__(self, source: str, dtype: torch.dtype) -> None:
        self._value_type = METAL_TYPES[dtype]
        library = torch.mps.compile_shader(f"#define VALUE_T {self._value_type}\n{source}")
        self._kernels = {
            name: (getattr(library, name), [p for p in parameters if p.buffer is not None])
            for name, parameters in parse_kernels(source).items()
        }

    def launch(self, kernel: str, threads: int, /, **arguments: Tensor | Sized | float) -> None:
        """Run `kernel` on `threads` threads, with arguments named as its parameters are."""
        if kernel not in self._kernels:
            raise DsMpsError(f"The Metal source has no kernel {kernel}. It has: {', '.join(self._kernels)}.")
        function, parameters = self._kernels[kernel]
        names = [parameter.name for parameter in parameters]
        if set(names) != set(arguments):
            raise DsMpsError(f"The Metal kernel {kernel} takes {names}, but got {list(arguments)}.")
        if any(parameter.buffer != position for position, parameter in enumerate(parameters)):
            raise DsMpsError(f"The Metal kernel {kernel} must number its buffers 0, 1, 2, ... in order.")
        if not 0 <= threads <= MAX_THREADS:
            raise DsMpsError(f"The Metal kernel {kernel} cannot run {threads} threads. Split the launch.")
        bound = [self._bind(kernel, p, arguments[p.name], threads) for p in parameters]
        if threads:
            function(*bound, threads=threads)
            Shader.launches += 1

    def _bind(self, kernel: str, parameter: Parameter, value: Any, threads: int) -> Tensor | float:
        declared = self._value_type if parameter.type == "VALUE_T" else parameter.type
        if not isinstance(value, Sized):
            if parameter.form == "&" and declared in _SCALARS:
                return _SCALARS[declared](value)
            value = Sized(value, threads)
        tensor, length = value
        if parameter.form == "&":
            problem = "must be declared `constant float&` or `constant long&`, or be a pointer to a tensor"
        elif not isinstance(tensor, Tensor) or not tensor.is_mps:
            problem = f"must be a tensor on mps, not {getattr(tensor, 'device', type(tensor).__name__)}"
        elif METAL_TYPES.get(tensor.dtype) != declared:
            problem = f"is declared {declared}, but the tensor is {tensor.dtype}"
        elif not tensor.is_contiguous():
            problem = "must be contiguous"
        elif tensor.numel() != length:
            problem = f"must have {length} elements, not {tensor.numel()}"
        else:
            return tensor
        raise DsMpsError(f"Argument `{parameter.name}` of the Metal kernel {kernel} {problem}.")
