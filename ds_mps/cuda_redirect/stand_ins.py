"""`torch.Generator` and `torch.cuda.FloatTensor`'s kind, which are C++ types that cannot be wrapped.

Each is taken out of its module, whose `__getattr__` then gives a stand-in to the user's code and the real
type to everyone else. A stand-in makes real objects, and recognises them in `isinstance`.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ds_mps.cuda_redirect.callers import user_is_calling
from ds_mps.cuda_redirect.devices import MPS, served

_KINDS = ("Float", "Double", "Half", "BFloat16", "Byte", "Char", "Short", "Int", "Long", "Bool")
_ON_CPU = {f"torch.cuda.{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _KINDS}


class _GeneratorType(type):
    def __call__(cls, device: Any = "cpu") -> torch._C.Generator:
        return torch._C.Generator(served(device))

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)


class _TensorType(type):
    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        return _ON_CPU[cls.__name__](*args).to(MPS)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.is_mps and value.dtype == cuda_dtype(cls)


def cuda_dtype(tensor_type: Any) -> torch.dtype | None:
    """The dtype of `torch.cuda.FloatTensor` or of its name, and None for anything that is not CUDA's."""
    name = tensor_type.__name__ if isinstance(tensor_type, _TensorType) else tensor_type
    return _ON_CPU[name].dtype if isinstance(name, str) and name in _ON_CPU else None


@functools.cache
def install(is_on: Callable[[], bool]) -> None:
    _serve(torch, {"Generator": _GeneratorType("Generator", (), {})}, is_on)
    _serve(torch.cuda, {name.rpartition(".")[2]: _TensorType(name, (), {}) for name in _ON_CPU}, is_on)


def _serve(module: ModuleType, stand_ins: dict[str, type], is_on: Callable[[], bool]) -> None:
    namespace = vars(module)
    real = {name: namespace[name] for name in stand_ins}
    previous = namespace.get("__getattr__")

    def __getattr__(name: str) -> Any:
        if name in real:
            return stand_ins[name] if is_on() and user_is_calling() else real[name]
        if previous is None:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return previous(name)

    namespace["__getattr__"] = __getattr__
    for name in real:
        del namespace[name]
