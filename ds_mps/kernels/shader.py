"""Launches Metal kernels. torch checks no argument, so each is checked here against the kernel's source."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_mps.errors import DsMpsError
from ds_mps.kernels.signature import Parameter, parse_kernels

# Metal's thread index has 32 bits. Half of that range leaves kernels room to add to an index.
MAX_THREADS = 2**31
SIMD_WIDTH = 32  # The threads that run in step, on every Apple GPU.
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


class CompiledKernel(NamedTuple):
    """What each launch would otherwise work out again. A model launches thousands in a step."""

    function: Any
    parameters: dict[str, Parameter]
    scalars: dict[str, type | None]  # the Python type that binds as it is
    is_numbered: bool

    @classmethod
    def of(cls, function: Any, parameters: list[Parameter]) -> "CompiledKernel":
        bound = {p.name: p for p in parameters if p.buffer is not None}
        scalars = {name: {"float&": float, "long&": int}.get(p.type + p.form) for name, p in bound.items()}
        return cls(function, bound, scalars, [p.buffer for p in bound.values()] == list(range(len(bound))))


class Shader:
    """A Metal source, compiled with the macro `VALUE_T` standing for `dtype`."""

    launches = 0  # of all shaders in this process

    def __init__(self, source: str, dtype: torch.dtype) -> None:
        self._value_type = METAL_TYPES[dtype]
        library = torch.mps.compile_shader(f"#define VALUE_T {self._value_type}\n{source}")
        self._kernels = {
            name: CompiledKernel.of(getattr(library, name), parameters)
            for name, parameters in parse_kernels(source).items()
        }

    def launch(self, kernel: str, threads: int, /, **arguments: Tensor | Sized | float) -> None:
        """Run `kernel` on `threads` threads, with arguments named as its parameters are.

        One more, `threads_per_threadgroup`, is for kernels whose threads work together.
        """
        group_size = arguments.pop("threads_per_threadgroup", None)
        if kernel not in self._kernels:
            raise DsMpsError(f"The Metal source has no kernel {kernel}. It has: {', '.join(self._kernels)}.")
        function, parameters, scalars, is_numbered = self._kernels[kernel]
        if parameters.keys() != arguments.keys():
            raise DsMpsError(
                f"The Metal kernel {kernel} takes {list(parameters)}, but got {list(arguments)}."
            )
        if not is_numbered:
            raise DsMpsError(f"The Metal kernel {kernel} must number its buffers 0, 1, 2, ... in order.")
        if not 0 <= threads <= MAX_THREADS:
            raise DsMpsError(f"The Metal kernel {kernel} cannot run {threads} threads. Split the launch.")
        bound = [
            value
            if type(value := arguments[name]) is scalars[name]
            else self._bind(kernel, p, value, threads)
            for name, p in parameters.items()
        ]
        if threads:
            function(*bound, threads=threads, group_size=group_size)
            Shader.launches += 1

    def _bind(self, kernel: str, parameter: Parameter, value: Any, threads: int) -> Tensor | float:
        declared = self._value_type if parameter.type == "VALUE_T" else parameter.type
        if isinstance(value, Sized):
            tensor, length = value
        elif parameter.form == "&" and declared in _SCALARS:
            return _SCALARS[declared](value)
        else:
            tensor, length = value, threads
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
