"""Declared patches, in modules named LIBRARY_TOPIC.

A module is loaded just before its library is, which may be during `import torch`. So at its top level it
imports only the standard library and our `patching`, `log`, `errors` and `settings`.
"""

import functools
import importlib
import os

from ds_mps import patching
from ds_mps.import_hooks import before_import


def _modules() -> list[str]:
    # pkgutil.iter_modules does the same, in a good part of the time that we may add to `import torch`.
    return sorted(name[:-3] for name in os.listdir(__path__[0]) if name.endswith(".py") and name[0] != "_")


def _declare(names: list[str]) -> None:
    for name in names:
        importlib.import_module(f"{__name__}.{name}")


def declare_all() -> None:
    """Fill `patching.PATCHES`, for those who list it."""
    _declare(_modules())


def _install(names: list[str]) -> None:
    _declare(names)
    patching.install()


def install() -> None:
    by_library: dict[str, list[str]] = {}
    for name in _modules():
        by_library.setdefault(name.partition("_")[0], []).append(name)
    for library, names in by_library.items():
        before_import(library, functools.partial(_install, names))
