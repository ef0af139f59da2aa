"""torchrun on a Mac, whose host name often does not resolve, or takes a minute to."""

from collections.abc import Callable
from typing import Any

from ds_mps.compat.torch import store
from ds_mps.patching import Group
from ds_mps.patching.entry_points import EntryPoint

_LOOKUP_SECONDS = 2

LOOPBACK = Group(
    "torchrun-loopback", "torchrun on one Mac", needed_by=EntryPoint("torch.distributed.run:run")
)
NO_LOOKUPS = Group("torchrun-host-name", "a quick start of torchrun", on_demand=True)


@LOOPBACK.patch(
    "torch.distributed.launcher.api:launch_agent",
    why="On one node torchrun advertises the host name, and opens its stores to the network.",
    remove_when="torchrun uses loopback for one node.",
    uses=["LaunchConfig.max_nodes", "LaunchConfig.local_addr", "LaunchConfig.rdzv_backend"],
)
def torchrun_on_loopback(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    from ds_mps.host import loopback, names

    is_one_mac = config.max_nodes == 1
    if is_one_mac:
        config.local_addr = config.local_addr or loopback.ADDRESS
    elif config.rdzv_backend != "static":  # The other Macs will be told to connect to this name.
        config.local_addr = config.local_addr or names.full_name(_LOOKUP_SECONDS)
    NO_LOOKUPS.start()
    try:
        with store.serving(only_this_mac=is_one_mac and not loopback.another_interface_is_named()):
            return original(config, *args, **kwargs)
    finally:
        NO_LOOKUPS.stop()


@NO_LOOKUPS.patch(
    "socket:getfqdn",
    why="torchrun looks up this Mac's full name to label each event and error, which can take 70 s.",
    remove_when="torchrun labels its events with the plain host name.",
)
def label_with_the_host_name(original: Callable[[str], str], name: str = "") -> str:
    import socket

    return socket.gethostname() if name in ("", socket.gethostname()) else original(name)
