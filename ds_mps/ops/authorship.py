"""Tells the libraries' code from the user's.

We have read what the libraries do with a model's logits and its loss. A subclass, a hook or a replaced method
may do anything, so it gets nothing that it could tell from plain PyTorch.
"""

import functools
from collections.abc import Collection, Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn

LIBRARIES = frozenset(
    {"torch", "transformers", "kernels", "timm", "peft", "bitsandbytes", "accelerate", "deepspeed", "ds_mps"}
    | {"abc", "builtins", "contextlib", "typing"}  # Their base classes and decorators come from these.
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def user_code_in_model(model: nn.Module, libraries: Collection[str] = LIBRARIES) -> str | None:
    """The name of some class, method or hook that no library wrote, and that the model's passes may run."""
    return next(filter(None, (user_code_in(code, libraries) for code in _code_of(model))), None)


def user_code_in(code: Any, libraries: Collection[str] = LIBRARIES) -> str | None:
    """The same for one class or callable, through all its decorators. What torch.compile made counts too."""
    while code is not None:
        if isinstance(code, MethodType):
            code = code.__func__
        elif isinstance(code, functools.partial):
            code = code.func
        else:
            if not isinstance(code, FunctionType | type):
                name, module = type(code).__qualname__, type(code).__module__
            elif isinstance(code, type):
                name, module = code.__qualname__, code.__module__
            else:  # A decorator copies `__module__` from what it wraps, but not its globals.
                name, module = code.__code__.co_name, code.__globals__.get("__name__", "")
            if module.partition(".")[0] not in libraries or hasattr(code, "get_compiler_config"):
                return f"{module}.{name}"
            code = getattr(code, "__wrapped__", None)
    return None


def _code_of(model: nn.Module) -> Iterator[Any]:
    modules: list[Any] = list(model.modules())
    for kind in dict.fromkeys(each.__class__ for each in modules):
        yield from (*kind.__mro__, kind.forward)
    for hooks in _HOOKS:
        yield from getattr(nn.modules.module, f"_global{hooks}").values()
    for module in modules:
        yield from filter(callable, vars(module).values())
        for hooks in _HOOKS:
            yield from getattr(module, hooks).values()
        # transformers looks the loss up in a table, which scripts may edit.
        if vars(module).get("loss_type"):
            yield getattr(module, "loss_function", None)
