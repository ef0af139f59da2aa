"""Makes the flops profiler's figures true under ZeRO-3."""

import functools
from collections.abc import Callable
from typing import Any

from ds_mps.hooks.deepspeed_startup import deepspeed_is_on_mps
from ds_mps.patching import patch

_PROFILER = "deepspeed.profiling.flops_profiler.profiler"


@patch(
    f"{_PROFILER}:FlopsProfiler.reset_profile",
    why="Under ZeRO-3 the flops profiler counts a partitioned parameter as empty.",
    remove_when="The profiler reads ds_numel.",
)
def count_partitioned_parameters(original: Callable[..., None], profiler: Any) -> None:
    original(profiler)
    if deepspeed_is_on_mps():
        for module in profiler.model.modules():
            if any(hasattr(parameter, "ds_numel") for parameter in module.parameters()):
                total = sum(getattr(p, "ds_numel", p.numel()) for p in module.parameters())
                module.__params__ = total - module.__expert_params__


@patch(
    f"{_PROFILER}:wrapFunc",
    why="ZeRO-3's linear calls addmm or matmul, so the flops profiler counts each linear layer twice.",
    remove_when="The profiler ignores the calls made inside a function that it has counted.",
)
def count_linear_once(original: Callable[..., Any], function: Any, compute: Any) -> Any:
    from deepspeed.profiling.flops_profiler import profiler

    counting = original(function, compute)
    if compute is not profiler._linear_flops_compute or not deepspeed_is_on_mps():
        return counting

    @functools.wraps(counting)
    def linear(*args: Any, **kwargs: Any) -> Any:
        tallies = profiler.module_flop_count[-1:] + profiler.module_mac_count[-1:]
        lengths = [len(tally) for tally in tallies]
        result = counting(*args, **kwargs)
        for tally, length in zip(tallies, lengths, strict=True):
            del tally[length + 1 :]  # The first new entry is linear's own.
        return result

    return linear
