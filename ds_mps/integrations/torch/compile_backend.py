"""The "ds_mps" torch.compile backend: inductor for each graph where it works, else `aot_eager`.

AOTAutograd traces the forward and backward graphs as it does for `aot_eager`, and each is offered to inductor
by itself. Inductor's version is used once it has matched the plain graph on the first real input.
"""

import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ds_mps.device.first_use import summary_of
from ds_mps.errors import ConfigError
from ds_mps.log import warn_once

# Allowed error, as a share of a tensor's largest value. Inductor reorders sums, and keeps in float32 the
# intermediates that eager code rounds to 16 bits. A miscompiled kernel is off by far more.
_TOLERANCE, _TOLERANCE_16_BIT = 1e-3, 5e-2
_REPEATABLE_NAMESPACES = ("aten", "prims")


def backend(
    graph: GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are inductor's, as `torch.compile` takes them. `name` only labels its logs."""
    config = _inductor_config(mode, options or {})

    def compile_graph(aten_graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return _Graph(aten_graph, inputs, config)

    trace = aot_autograd(
        fw_compiler=compile_graph, partition_fn=_partition, keep_inference_input_mutations=True
    )
    return trace(graph, example_inputs)


def touches_mps(graph: GraphModule, example_inputs: list[Any]) -> bool:
    """For a graph as dynamo hands it to a backend."""
    values = tree_leaves([example_inputs, [node.meta.get("example_value") for node in _nodes(graph)]])
    return any(isinstance(value, Tensor) and value.device.type == "mps" for value in values)


def _partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    """Split a graph into forward and backward.

    `aot_eager` always takes the minimum cut, which may recompute a value from a buffer that the forward pass
    has changed since. That applies the change twice and gives wrong gradients (torch 2.13).
    """
    split = default_partition if _mutated_inputs(joint) else min_cut_rematerialization_partition
    return split(joint, inputs, **options)


def _inductor_config(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    import torch._inductor.config

    # With torch's own random operators, dropout draws what it draws in uncompiled code.
    config = {"fallback_random": True, **torch._inductor.list_mode_options(mode or "default")}
    config.update({name.replace("-", "_"): value for name, value in options.items()})
    if unknown := config.keys() - set(torch._inductor.list_options()):
        raise ConfigError(f"Inductor has no option {sorted(unknown)}. See torch._inductor.list_options().")
    return config


def _fall_back(reason: str) -> None:
    warn_once(f"torch.compile is using aot_eager in place of inductor for a graph: {reason}", key="inductor")


class _Graph:
    """One forward or backward graph. AOTAutograd calls it with a list, which it empties to free memory."""

    def __init__(self, graph: GraphModule, example_inputs: list[Any], config: dict[str, Any]) -> None:
        self._boxed_call = True  # On the instance, because torch's wrappers copy only its __dict__.
        self._graph = graph
        self._compiled = _compile_with_inductor(graph, example_inputs, config)
        self._plain = boxed_nop(graph, example_inputs)  # Last, since it changes how the graph is called.
        self._run = self._run_both if self._compiled else self._plain

    def __call__(self, args: list[Any]) -> Any:
        return self._run(args)

    def _run_compiled(self, args: list[Any]) -> Any:
        inputs = args.copy()
        args.clear()
        return self._compiled(*inputs)

    def _run_both(self, args: list[Any]) -> Any:
        """Try inductor's version on copies of whatever the graph changes, then run the plain one for real."""
        mutated = _mutated_inputs(self._graph)
        trial_args = [_clone(arg) if position in mutated else arg for position, arg in enumerate(args)]
        changed = [args[position] for position in mutated]
        devices = [0] if any(tensor.is_mps for tensor in _traced_tensors(self._graph)) else []
        problem = None
        try:
            with torch.random.fork_rng(devices, device_type="mps"):
                actual = [*self._compiled(*trial_args), *(trial_args[position] for position in mutated)]
        except Exception as error:
            problem = f"inductor's code failed ({summary_of(error)})."
        del trial_args
        outputs = self._plain(args)
        if problem is None and not _agree(actual, [*outputs, *changed], _tolerance(self._graph)):
            problem = "inductor's code gave different results."
        if problem:
            _fall_back(problem)
        self._run = self._plain if problem else self._run_compiled
        return outputs


def _compile_with_inductor(graph: GraphModule, inputs: list[Any], config: dict[str, Any]) -> Any:
    """Inductor's version of the graph, or None after a warning."""
    if operator := next(_unrepeatable_operators(graph), None):
        _fall_back(f"checking inductor's result would run {operator} twice.")
        return None
    try:
        from torch._inductor.compile_fx import compile_fx

        # Inductor edits the graph and the tracing context it gets, and the fallback needs both as they are.
        with unset_fake_temporarily():  # The graph's constants are real tensors.
            spare = copy.deepcopy(graph)
        with tracing(TracingContext(detect_fake_mode(inputs))), torch.no_grad():
            return compile_fx(spare, inputs, config_patches=config)
    except Exception as error:
        _fall_back(f"inductor could not compile it ({summary_of(error)}).")
        return None


def _nodes(graph: GraphModule) -> Iterator[Node]:
    for module in graph.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def _unrepeatable_operators(graph: GraphModule) -> Iterator[str]:
    """Collectives and custom operators, whose effects may reach beyond their arguments."""
    for node in _nodes(graph):
        for item in (node.target, *node.args):
            if isinstance(item, torch._ops.OpOverload) and item.namespace not in _REPEATABLE_NAMESPACES:
                yield item.name()


def _mutated_inputs(graph: GraphModule) -> list[int]:
    """The graph is functional, except that it may end by writing new values into its inputs."""
    inputs = graph.graph.find_nodes(op="placeholder")
    written = {
        node.args[0]
        for node in graph.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    }
    return [position for position, node in enumerate(inputs) if node in written]


def _clone(tensor: Tensor) -> Tensor:
    """A copy with the same strides, which compiled code depends on."""
    return torch._prims_common.clone_preserve_strides(tensor.detach())


def _traced_tensors(graph: GraphModule) -> Iterator[Tensor]:
    return (node.meta["val"] for node in _nodes(graph) if isinstance(node.meta.get("val"), Tensor))


def _tolerance(graph: GraphModule) -> float:
    narrow = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in _traced_tensors(graph))
    return _TOLERANCE_16_BIT if narrow else _TOLERANCE


def _agree(actual: Sequence[Any], expected: Sequence[Any], tolerance: float) -> bool:
    if len(actual) != len(expected):
        return False
    sizes = [_largest(item) for item in expected if isinstance(item, Tensor) and item.is_floating_point()]
    # A result that is zero on paper, such as the gradient of attention's key bias, is all rounding error.
    # It is judged by the size of its neighbours.
    floor = statistics.median_high(sizes or [0])
    return all(_close(*pair, tolerance, floor) for pair in zip(actual, expected, strict=True))


def _close(actual: Any, expected: Any, tolerance: float, floor: float) -> bool:
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return type(actual) is type(expected) and actual == expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.is_floating_point() or expected.is_complex():
        same_overflows = torch.equal(actual.isfinite(), expected.isfinite())
        return same_overflows and _largest(actual - expected) <= tolerance * max(_largest(expected), floor)
    # Rounding can flip a few of a mask's bits or an argmax's choices.
    return int((actual != expected).sum()) <= tolerance * expected.numel()


def _largest(tensor: Tensor) -> float:
    """The largest finite magnitude."""
    return float(tensor.detach().abs().nan_to_num_(0, 0).max()) if tensor.numel() else 0.0
