"""torchrun on one Mac."""

from collections.abc import Callable
from typing import Any

from ds_mps.patching import Group
from ds_mps.patching.entry_points import EntryPoint

LOOPBACK = Group(
    "torchrun-loopback", "torchrun on one Mac", needed_by=EntryPoint("torch.distributed.run:run")
)


@LOOPBACK.patch(
    "torch.distributed.launcher.api:launch_agent",
    why="On one node torchrun advertises the host name, which on a Mac often does not resolve.",
    remove_when="torchrun uses loopback for one node.",
    uses=["LaunchConfig.max_nodes", "LaunchConfig.local_addr"],
)
def torchrun_on_loopback(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    if config.max_nodes == 1 and not config.local_addr:
        config.local_addr = "127.0.0.1"
    return original(config, *args, **kwargs)
