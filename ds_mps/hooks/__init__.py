"""Declared patches, in modules named after the upstream library and the topic.

Every module here is imported during `import torch`, so at its top level it imports only the standard
library, `ds_mps.patching`, `ds_mps.log`, `ds_mps.errors` and `ds_mps.settings`.
"""

import importlib
import pkgutil


def declare_all() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
