"""One form for every change to another library: its target, its reason, and when it can go.

Declaring a patch imports nothing. `install` applies each one once its module has been imported.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, TypeVar

from ds_mps import settings
from ds_mps.errors import PatchError
from ds_mps.import_hooks import after_import
from ds_mps.log import warn_once

F = TypeVar("F", bound=Callable[..., Any])
State = Literal["declared", "waiting", "applied", "not needed", "skipped", "target moved"]
PATCHES: list["Patch"] = []


class Patch:
    """A declared patch. `name` is its function's name, as `DS_MPS_SKIP_PATCHES` takes it."""

    def __init__(
        self, name: str, target: str, why: str, remove_when: str, required: bool, act: Callable[..., bool]
    ) -> None:
        self.name, self.target, self.why, self.remove_when = name, target, why, remove_when
        self.required = required
        self.module, _, self._path = target.partition(":")
        self.state: State = "declared"
        self._act = act

    def apply(self, module: ModuleType) -> None:
        *parents, attribute = self._path.split(".")
        try:
            owner = functools.reduce(getattr, parents, module)
            self.state = "applied" if self._act(owner, attribute) else "not needed"
        except AttributeError as error:
            self.state = "target moved"
            message = (
                f"The patch {self.name} cannot find {self.target} ({error}), so this version of "
                f"{self.module.partition('.')[0]} is one that ds_mps does not know. The patch exists "
                f"because: {self.why} Upgrade ds-mps, or install a version listed in its README."
            )
            if self.required:
                raise PatchError(message) from error
            warn_once(message)


def _declare(
    target: str, why: str, remove_when: str, required: bool, act: Callable[..., bool]
) -> Callable[[F], F]:
    def register(function: F) -> F:
        bound = functools.partial(act, function)
        PATCHES.append(Patch(function.__name__, target, why, remove_when, required, bound))
        return function

    return register


def patch(target: str, *, why: str, remove_when: str, required: bool = False) -> Callable[[F], F]:
    """Wrap "module:function" or "module:Class.member" with `replacement(original, *args, **kwargs)`.

    `required` means that results could be wrong without it, so a moved target is an error.
    """
    return _declare(target, why, remove_when, required, _wrap)


def installed_since(library: str, release: str) -> bool:
    """For declaring a patch only where its target exists. It works while the library is half imported."""
    from importlib.metadata import PackageNotFoundError, version

    from packaging.version import Version

    try:
        return Version(version(library)).release >= Version(release).release
    except PackageNotFoundError:  # It is absent, and someone only asks for it; or it is a source checkout.
        return True


def supply(target: str, *, why: str, remove_when: str, required: bool = False) -> Callable[[F], F]:
    """Give "module:name" the value that the decorated function returns, unless it exists already."""
    return _declare(target, why, remove_when, required, _supply)


def on_import(module: str, *, why: str, remove_when: str, required: bool = False) -> Callable[[F], F]:
    """Call the decorated function with `module`, as soon as that has been imported."""
    return _declare(module, why, remove_when, required, _call)


def _wrap(replacement: Callable[..., Any], owner: Any, name: str) -> bool:
    found = inspect.getattr_static(owner, name)
    original: Any = found
    if isinstance(found, property):
        original = found.fget
    elif isinstance(found, staticmethod | classmethod):
        original = found.__func__

    # A plain function, not a proxy object: torch.compile and pickle must see through it.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    if isinstance(found, property):
        setattr(owner, name, found.getter(wrapper))
    elif isinstance(found, staticmethod | classmethod):
        setattr(owner, name, type(found)(wrapper))
    else:
        setattr(owner, name, wrapper)
    if isinstance(owner, ModuleType):
        _rebind_imported_names(owner, name, found, wrapper)
    return True


def _rebind_imported_names(owner: ModuleType, name: str, old: Any, new: Any) -> None:
    """Reach the modules of the same package that already ran `from owner import name`."""
    package = owner.__name__.partition(".")[0]
    if owner.__name__.startswith("torch.distributed."):
        package = "torch.distributed"  # Searching all of torch would slow `import torch`.
    for module_name in _loaded_modules(package, len(sys.modules)):
        if getattr(sys.modules.get(module_name), "__dict__", {}).get(name) is old:
            setattr(sys.modules[module_name], name, new)


@functools.lru_cache(maxsize=1)
def _loaded_modules(package: str, cache_key: int) -> list[str]:
    return [name for name in list(sys.modules) if name.startswith(package)]


def _supply(make: Callable[[], Any], owner: Any, name: str) -> bool:
    if hasattr(owner, name):
        return False
    setattr(owner, name, make())
    return True


def _call(function: Callable[[ModuleType], Any], module: ModuleType, _: str) -> bool:
    function(module)
    return True


def install() -> None:
    """Arm every declared patch. Those armed before are left as they are."""
    skipped = settings.SKIP_PATCHES.get()
    for declared in PATCHES:
        if declared.state == "declared" and declared.name in skipped:
            declared.state = "skipped"
        elif declared.state == "declared":
            declared.state = "waiting"
            after_import(declared.module, declared.apply)
