"""Repeated small collectives skip the dispatcher. Without these they are as right, only slower."""

from collections.abc import Callable
from typing import Any

from ds_mps.patching import patch

# `ds_mps.comm.groups.replay`, once the first group has started.
_replay: list[Callable[..., Any]] = []


def use(replay: Callable[..., Any]) -> None:
    _replay[:] = [replay]


def _method(name: str) -> Callable[[Any], Any]:
    return patch(
        f"torch.distributed.distributed_c10d:ProcessGroup.{name}",
        why="Reaching a Python kernel through the dispatcher takes as long as exchanging a small message.",
        remove_when="Our kernels are native.",
    )


@_method("allreduce")
def replay_all_reduce(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    usual = _replay and len(args) == 2 and not kwargs and type(args[0]) is list and len(args[0]) == 1
    work = usual and _replay[0](group, "all_reduce", args[0][0], args[0][0], args[1])
    return work or original(group, *args, **kwargs)


def _output_and_input(name: str, original: Callable[..., Any], group: Any, args: Any, kwargs: Any) -> Any:
    work = _replay and len(args) == 3 and not kwargs and _replay[0](group, name, args[1], args[0], args[2])
    return work or original(group, *args, **kwargs)


@_method("all_gather_single")
def replay_all_gather(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    return _output_and_input("all_gather_into_tensor", original, group, args, kwargs)


@_method("reduce_scatter_single")
def replay_reduce_scatter(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    return _output_and_input("reduce_scatter_tensor", original, group, args, kwargs)
