"""Faults in DeepSpeed's pipeline engine that would train silently wrong."""

from collections.abc import Callable
from typing import Any

from ds_mps.patching import patch


class _EveryStageCounts:
    """A pipeline's grid, but the rank that counts unsplit weights is the first of each stage, not of all."""

    def __init__(self, grid: Any) -> None:
        self._grid = grid

    def get_model_parallel_rank(self) -> int:
        return self._grid.get_slice_parallel_rank()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)


@patch(
    "deepspeed.runtime.engine:DeepSpeedEngine.clip_fp32_gradients",
    why="In fp32 with no ZeRO, a pipeline is clipped by the gradient norm of its first stage alone.",
    remove_when="clip_grad_norm_ counts every stage, and tied weights once.",
    required=True,
)
def clip_by_the_norm_of_all_stages(original: Callable[..., None], engine: Any) -> None:
    if not (engine.pipeline_parallelism and engine.device.type == "mps"):
        return original(engine)
    from deepspeed.runtime.utils import clip_grad_norm_

    counted: list[Any] = []
    copies: list[Any] = []
    for parameter in engine.module.parameters():
        if parameter.grad is not None:
            (copies if getattr(parameter, "ds_pipe_replicated", False) else counted).append(parameter)
    if not counted:  # DeepSpeed takes the device from the first parameter, and every stage must join the sum.
        counted = [_with_zero_gradient(engine.device)]
    limit = engine.gradient_clipping()
    norm = clip_grad_norm_(counted, limit, mpu=_EveryStageCounts(engine.mpu))
    for parameter in copies:
        parameter.grad.mul_((limit / (norm + 1e-6)).clamp(max=1))  # As DeepSpeed scales the others.


def _with_zero_gradient(device: Any) -> Any:
    import torch

    parameter = torch.zeros(1, device=device, requires_grad=True)
    parameter.grad = torch.zeros_like(parameter)
    return parameter
