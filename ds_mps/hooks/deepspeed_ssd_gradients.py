"""Frees ZeRO-3's host copy of a gradient once that gradient is on the SSD.

DeepSpeed accumulates gradients in a host buffer as large as the model, and swaps out a copy of each in a
step's last backward pass. Here the original is freed at that point. In the rare case that it is needed again
before the step, as for a layer used under two reentrant checkpoints, it is first read back.
"""

import math
from collections.abc import Callable
from typing import Any

from ds_mps.hooks.deepspeed_startup import deepspeed_is_on_mps
from ds_mps.patching import installed_since, patch

_STAGE3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
_KEPT_TWICE: dict[str, Any] = {
    "why": "With the optimizer on the SSD, a second copy of all gradients stays in host memory.",
    "remove_when": "DeepSpeed accumulates swapped gradients in their swap files.",
    "required": True,
}


@patch(f"{_STAGE3}._setup_for_real_optimizer", **_KEPT_TWICE)
def keep_gradients_in_own_pages(original: Callable[..., None], zero: Any, *args: Any, **kwargs: Any) -> None:
    original(zero, *args, **kwargs)
    # Subclasses fill and read the buffer in ways of their own.
    is_plain = type(zero).__name__ == "DeepSpeedZeroOptimizer_Stage3" and not zero.zenflow
    if not (zero.swap_optimizer and is_plain and deepspeed_is_on_mps()):
        return
    import torch

    from ds_mps.offload.pages import page_aligned

    buffers = zero.grad_partitions_flat_buffers
    if any(zero.master_weights_and_grads_dtype not in (torch.float32, dtype) for dtype in buffers):
        return  # The swap files would hold less precision than the buffer.
    for dtype, buffer in buffers.items():
        buffer.data = page_aligned(buffer.numel(), dtype)
    zero._freeable_gradients = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
    for part in zero._freeable_gradients.values():
        part.data = buffers[part.dtype].narrow(0, part.storage_offset(), part.numel())


def _is_on_ssd(zero: Any, param: Any) -> bool:
    return (
        hasattr(zero, "_freeable_gradients")
        and param.ds_id in zero._offload_copied_param_ids
        and zero._swappable_optimizer_subgroup(zero.grad_position[param.ds_id][0])
    )


@patch(f"{_STAGE3}._offload_grad_partition_at_boundary", **_KEPT_TWICE)
def free_swapped_gradient(
    original: Callable[..., None], zero: Any, param: Any, gradient: Any, *args: Any, **kwargs: Any
) -> None:
    original(zero, param, gradient, *args, **kwargs)
    # One that has overflowed stays, because the buffer is where DeepSpeed looks for overflow.
    if _is_on_ssd(zero, param) and gradient.is_mps and math.isfinite(zero.norm_for_param_grads[param.ds_id]):
        from ds_mps.offload.pages import discard_pages

        discard_pages(zero._freeable_gradients[param.ds_id])


def read_back_freed_gradients(original: Callable[..., Any], zero: Any, params: Any, *args: Any) -> Any:
    for param in params:
        if _is_on_ssd(zero, param):
            swapped, _ = zero._get_fp32_grad_state_partition(param, release_swap_buffers=True)
            zero._freeable_gradients[param.ds_id].copy_(swapped)
    return original(zero, params, *args)


if installed_since("deepspeed", "0.20"):  # An older release is refused when used, but must still import.
    for _method in ("partition_grads", "_offload_grad_partitions_at_boundary"):
        patch(f"{_STAGE3}.{_method}", **_KEPT_TWICE)(read_back_freed_gradients)
