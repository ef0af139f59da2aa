"""Runs a function when a module has been imported, whatever the order of imports.

wrapt has such hooks, but importing it alone would add 10 ms to every `import torch`, and it
fires too early for a module that is itself in the middle of importing torch.
"""

import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
_first: dict[str, Callable[[], None]] = {}


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action(module)` once the module's body has run, before its importer goes on."""
    module = sys.modules.get(name)
    if module is not None and not _is_executing(module):
        action(module)
        return
    _waiting.setdefault(name, []).append(action)
    if module is not None:
        _notify_at_end(module)
    _watch_imports()


def before_import(name: str, action: Callable[[], None]) -> None:
    """Call `action()` when the module is first looked for, or now if that has happened."""
    if name in sys.modules:
        action()
    else:
        _first[name] = action
        _watch_imports()


def _watch_imports() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _imported(name: str, module: ModuleType) -> None:
    for action in _waiting.pop(name, ()):
        action(module)


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _imported(module.__spec__.name, module)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in _first:
            _first.pop(name)()
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader)
                return spec
        return None


def _is_executing(module: ModuleType) -> bool:
    if not getattr(getattr(module, "__spec__", None), "_initializing", False):
        return False
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is module.__dict__ and frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False


def _notify_at_end(module: ModuleType) -> None:
    """No finder sees an import that is under way, but importlib clears a flag on its spec at the end."""
    spec: Any = module.__spec__
    base: Any = type(spec)

    class NotifyingSpec(base):
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value and self.name in sys.modules:
                _imported(self.name, module)

    spec.__class__ = NotifyingSpec
