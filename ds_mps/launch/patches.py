"""`deepspeed --hostfile` on Macs, through the code of `ds-mps launch`."""

import os
import sys
from collections.abc import Callable
from typing import Any

from ds_mps.errors import DsMpsError
from ds_mps.patching import Group, entry_points

HOSTFILE = Group(
    "deepspeed-hostfile", "hostfiles", needed_by=entry_points.DEEPSPEED_LAUNCHER, any_device=True
)
SSH = Group(
    "deepspeed-over-ssh",
    "the deepspeed command on several Macs",
    needed_by=entry_points.DEEPSPEED_LAUNCHER,
    any_device=True,
)


@HOSTFILE.patch(
    "deepspeed.launcher.runner:fetch_hostfile",
    why="A byte-order mark becomes part of the first host's name, and a name may be an ssh option.",
    remove_when="DeepSpeed reads hostfiles as utf-8-sig and checks the names.",
)
def tolerant_hostfile(original: Callable[..., Any], hostfile_path: str) -> Any:
    if not os.path.isfile(hostfile_path):
        return original(hostfile_path)
    from ds_mps.launch.hosts import read_hostfile

    return {host.name: host.slots for host in read_hostfile(hostfile_path)}


@SSH.patch(
    "deepspeed.launcher.runner:main",
    why="Several hosts need pdsh and `hostname -I`, which macOS lacks.",
    remove_when="DeepSpeed starts ranks over plain ssh and lets the link be chosen.",
)
def launch_over_ssh(original: Callable[..., Any], args: list[str] | None = None) -> Any:
    from ds_mps.launch import deepspeed_command

    try:
        return deepspeed_command.run(original, args)
    except DsMpsError as error:
        sys.exit(f"ds-mps: {error}")
