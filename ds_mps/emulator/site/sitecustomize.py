"""`ds-mps emulate` puts this folder on PYTHONPATH, so that every Python it starts gets the device."""

import os
import sys
from importlib import machinery, util


class _DeviceLoader:
    """Finds no module; it only acts at certain moments of `import torch`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch._C":
            from ds_mps.emulator import library

            library.load()
        elif name == "torch.mps.streams":
            from ds_mps.emulator import streams

            streams.install()
        elif name == "torch._meta_registrations":
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            from ds_mps.emulator import python_side

            python_side.install()


def _run_the_one_we_hide() -> None:
    # Another install's copy of this folder may be on the path too.
    ours = os.path.join("ds_mps", "emulator", "site")
    others = [folder for folder in sys.path if not os.path.normpath(folder).endswith(ours)]
    spec = machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(util.module_from_spec(spec))


sys.meta_path.insert(0, _DeviceLoader())
_run_the_one_we_hide()
