"""Where DeepSpeed's use of its ops assumes CUDA's kernels or CUDA's compiler."""

import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ds_mps.patching import patch

_SMALLEST_GROUP = 64  # with a 4-byte scale each, smaller groups would send much of what 8 bits save


def _on_mps() -> bool:
    from deepspeed.accelerator import get_accelerator

    return bool(get_accelerator().device_name() == "mps")


@patch(
    "deepspeed.runtime.compiler:compile",
    why="Muon is compiled with inductor unasked, and inductor's mps backend is a prototype that can fail.",
    remove_when="DeepSpeed compiles Muon only on request, with the accelerator's backend.",
)
def leave_muon_uncompiled(original: Callable[[], Any]) -> Any:
    return (lambda function: function) if _on_mps() else original()


@patch(
    "deepspeed.env_report:op_report",
    why="ds_report calls every op not installed, and says that it needs ninja and a compiler.",
    remove_when="ds_report asks each builder whether it is installed.",
)
def report_ops_truly(original: Callable[..., None], verbose: bool = True) -> None:
    if not _on_mps():
        return original(verbose)
    from ds_mps.op_builder.report import op_table

    print(op_table(with_advice=verbose))


@patch(
    "deepspeed.runtime.zero.weight_quantizer:ZeROWeightQuantizer.quantize",
    why="It refuses partitions that are not a multiple of 8 long, which only CUDA's kernel needs.",
    remove_when="DeepSpeed leaves the choice of groups to the quantizer op.",
)
def quantize_weights_of_any_size(
    original: Callable[..., Any], self: Any, param: Any, groups: int | None = None
) -> Any:
    length = param.numel()
    if groups is None and length % 8 and _on_mps():
        if length not in self.group_size_cache:
            self.group_size_cache[length] = length // _group_size(length, self.target_group_size)
        groups = self.group_size_cache[length]
    return original(self, param, groups)


def _group_size(length: int, target: int) -> int:
    """The divisor of `length` nearest to `target`, by ratio."""
    small = [size for size in range(1, math.isqrt(length) + 1) if length % size == 0]
    sizes = [size for size in [*small, *(length // size for size in small)] if size >= _SMALLEST_GROUP]
    return min(sizes, key=lambda size: max(size / target, target / size), default=length)


@patch(
    "deepspeed.runtime.comm.coalesced_collectives:all_to_all_quant_reduce",
    why="Quantized gradients are summed in fp16, where small bf16 and fp32 gradients silently become zero.",
    remove_when="DeepSpeed dequantizes gradients to float32 or to their own dtype.",
    required=True,
)
def sum_quantized_gradients_in_float32(
    original: Callable[..., Any], tensors: list[Any], *args: Any, **kwargs: Any
) -> Any:
    if not _on_mps():
        return original(tensors, *args, **kwargs)
    from ds_mps.kernels import quantizer

    module: Any = sys.modules["deepspeed.runtime.comm.coalesced_collectives"]
    module.quantizer_module = SimpleNamespace(**{**vars(quantizer), "dequantize": quantizer.dequantize_fp32})
    partitions = original(tensors, *args, **kwargs)
    return [partition.to(tensor.dtype) for partition, tensor in zip(partitions, tensors, strict=True)]
