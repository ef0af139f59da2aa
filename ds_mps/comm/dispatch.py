"""Our kernels for torch's `c10d` operators. Every caller, in Python or C++, ends up in these."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import ProcessGroup, Work

from ds_mps.comm import activity, algorithms, groups, point_to_point, table
from ds_mps.comm.call import Call
from ds_mps.comm.channel import Channel
from ds_mps.comm.handle import DONE, finished_work
from ds_mps.comm.reductions import reduction_for
from ds_mps.comm.region import Region
from ds_mps.errors import CollectiveError
from ds_mps.transfer.decorator import mps_compatible

Kernel = Callable[..., Any]
_CPU_KEY = torch.DispatchKeySet(torch.DispatchKey.CPU)
_DONE = DONE.boxed()
_announce = functools.cache(groups.announce)


class _Operator:
    """Binds arguments by name from the live schema, which differs between torch versions."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.overload = getattr(torch.ops.c10d, name).default
        schema = self.overload._schema
        self._names = [argument.name for argument in schema.arguments]
        # A Python kernel is not given trailing arguments that equal their defaults.
        self._defaults = tuple(argument.default_value for argument in schema.arguments)
        self.returns_outputs = len(schema.returns) == 2

    def bind(self, args: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self._names, args + self._defaults[len(args) :], strict=True))

    def on_other_backend(self, group: ProcessGroup, args: tuple[Any, ...]) -> Any:
        if group.name() != "fake":  # That one moves no data; torch uses it for tracing.
            raise CollectiveError(
                f"mps tensors need a gloo process group, and this one uses {group.name()}. "
                'Start it with backend="gloo".'
            )
        return self.overload.redispatch(_CPU_KEY, *args)


def _regions(item: Any) -> Any:
    return [Region(tensor) for tensor in item] if type(item) is list else Region(item)


def _flattened(item: Any) -> list[torch.Tensor]:
    return [tensor for part in item for tensor in _flattened(part)] if type(item) is list else [item]


def _bad_arguments(name: str, error: ValueError) -> ValueError:
    return ValueError(f"Bad arguments to {name}: {error}. Nothing was sent, and the group is still usable.")


def _plan(entry: table.Collective, bound: dict[str, Any], channel: Channel) -> list[algorithms.Plan]:
    outputs = entry.writes[1](bound[entry.writes[0]])
    inputs = entry.reads[1](bound[entry.reads[0]]) if entry.reads else None
    if inputs is not None and len(inputs) != len(outputs):
        raise ValueError(f"it got {len(inputs)} inputs and {len(outputs)} outputs")
    plans = []
    for index, output in enumerate(outputs):
        arguments = [_regions(output)] if inputs is None else [_regions(output), _regions(inputs[index])]
        for option in entry.options:
            value = bound[option]
            if option == "reduce_op":
                value = reduction_for(value.op(), output.dtype)
            elif option == "root_rank" and not 0 <= value < channel.ranks:
                raise ValueError(f"the root {value} is not among the group's {channel.ranks} ranks")
            arguments.append(value)
        plans.append(entry.algorithm(channel.me, channel.ranks, *arguments))
    return plans


def _collective(operator: _Operator, entry: table.Collective) -> Kernel:
    name = entry.algorithm.__name__

    def kernel(*args: Any) -> Any:
        bound = operator.bind(args)
        group = ProcessGroup.unbox(bound["process_group"])
        channel = groups.channel_of(group)
        if channel is None:
            return operator.on_other_backend(group, args)
        _announce()
        try:
            call = Call(name, _plan(entry, bound, channel), channel.me)
        except ValueError as error:
            raise _bad_arguments(name, error) from None
        outputs = bound[entry.writes[0]]
        if bound["async_op"] and channel.ranks > 1:
            work = channel.submit(call, _flattened(outputs), None).boxed()
        else:
            channel.run_now(call)
            work = finished_work(_flattened(outputs)).boxed() if bound["async_op"] else _DONE
        return (outputs, work) if operator.returns_outputs else work

    return kernel


def _with_nested_lists(operator: _Operator, entry: table.Collective, on_mps: Kernel) -> Kernel:
    """torch picks a kernel without looking into nested lists, so a CPU tensor sends an mps list to gloo."""

    @mps_compatible
    def on_host(*args: Any) -> None:
        result = operator.overload.redispatch(_CPU_KEY, *args)
        Work.unbox(result[1] if operator.returns_outputs else result).wait()

    def kernel(keys: torch.DispatchKeySet, *args: Any) -> Any:
        keys = keys.remove(torch.DispatchKey.BackendSelect)
        key = keys.highestPriorityTypeId()
        if key == torch.DispatchKey.MPS:
            return on_mps(*args)
        if key != torch.DispatchKey.CPU or not any(tensor.is_mps for tensor in _flattened(list(args[:2]))):
            return operator.overload.redispatch(keys, *args)
        # The other ranks pass a CPU tensor too, and may have no list at all, so this has to be gloo's call.
        with torch.no_grad():
            on_host(*args)
        outputs = operator.bind(args)[entry.writes[0]]
        work = finished_work(_flattened(outputs)).boxed()
        return (outputs, work) if operator.returns_outputs else work

    return kernel


def _transfer(operator: _Operator, receiving: bool) -> Kernel:
    def kernel(*args: Any) -> Any:
        bound = operator.bind(args)
        group = ProcessGroup.unbox(bound["process_group"])
        channel = groups.channel_of(group)
        if channel is None:
            return operator.on_other_backend(group, args)
        _announce()
        tensors, peer, tag = bound["tensors"], bound.get("src", bound.get("dst")), bound["tag"]
        try:
            point_to_point.check(tensors, receiving, peer, tag, channel.me, channel.ranks)
        except ValueError as error:
            raise _bad_arguments("recv" if receiving else "send", error) from None
        return channel.transfer(tensors[0], receiving, peer, tag).boxed()

    return kernel


def _barrier(operator: _Operator) -> Kernel:
    """Ours orders it after queued calls and checks agreement; gloo's waits for collectives on CPU tensors."""

    def kernel(keys: torch.DispatchKeySet, *args: Any) -> Any:
        bound = operator.bind(args)
        channel = groups.channel_of(ProcessGroup.unbox(bound["process_group"]))
        if channel is None:
            return operator.overload.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)

        def on_gloo() -> Any:
            return Work.unbox(operator.overload.redispatch(_CPU_KEY, *args))

        call = Call("barrier", [algorithms.barrier(channel.ranks)], channel.me)
        if bound["timeout"] > 0:
            call.timeout = timedelta(milliseconds=bound["timeout"])
        if channel.ranks == 1:
            return on_gloo().boxed()
        if bound["async_op"]:
            return channel.submit(call, [bound["tensor"]], on_gloo().wait).boxed()
        channel.run_now(call)
        with activity.waiting("barrier"):
            on_gloo().wait()
        return _DONE

    return kernel


def _check_for_nan(tensor: torch.Tensor) -> None:
    if tensor.isnan().any():
        raise RuntimeError("NaN found in a tensor passed to a collective.")


def _refuse_sparse(*args: Any) -> None:
    raise _bad_arguments(
        "a collective", ValueError("sparse tensors are not supported on mps; use .to_dense()")
    )


@functools.cache
def register() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for name, entry in table.COLLECTIVES.items():
        if hasattr(torch.ops.c10d, name):
            operator = _Operator(name)
            library.impl(name, kernel := _collective(operator, entry), "MPS")
            library.impl(name, _refuse_sparse, "SparseMPS")
            if "Tensor[][]" in str(operator.overload._schema):
                library.impl(
                    name, _with_nested_lists(operator, entry, kernel), "BackendSelect", with_keyset=True
                )
    for name in ("send", "recv_", "recv_any_source_"):
        library.impl(name, _transfer(_Operator(name), receiving=name != "send"), "MPS")
        library.impl(name, _refuse_sparse, "SparseMPS")
    # torch sends a barrier to the CPU key or the MPS key, by its arguments. This key comes before both.
    library.impl("barrier", _barrier(_Operator("barrier")), "BackendSelect", with_keyset=True)
    monitored = torch.ops.c10d.monitored_barrier_.default
    library.impl("monitored_barrier_", functools.partial(monitored.redispatch, _CPU_KEY), "MPS")
    library.impl("check_for_nan", _check_for_nan, "MPS")
    return library
