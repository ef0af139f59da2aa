"""Faults in DeepSpeed's mixed precision that would train silently wrong."""

from collections.abc import Callable
from typing import Any

from ds_mps.patching import patch


@patch(
    "deepspeed.runtime.engine:DeepSpeedEngine.backward",
    why="With fp16 and no ZeRO, gradients are divided by a loss scale that the loss was never multiplied by.",
    remove_when="DeepSpeedEngine.backward scales the loss for FP16_Optimizer.",
    required=True,
)
def scale_fp16_loss_without_zero(
    original: Callable[..., Any],
    engine: Any,
    loss: Any,
    retain_graph: bool = False,
    scale_wrt_gas: bool = True,
) -> Any:
    optimizer = engine.optimizer
    scaling = getattr(optimizer, "loss_scale_config", None)
    if scaling and scaling.use_grad_scaling and engine.device.type == "mps" and loss.requires_grad:
        scale = optimizer.external_loss_scale if optimizer.custom_loss_scaler else scaling.cur_scale
        if scale_wrt_gas:
            scale /= engine.gradient_accumulation_steps()
        # The gradient is set, not multiplied, so this stays right on a DeepSpeed that scales by itself.
        loss = loss.float().clone()
        loss.register_hook(lambda gradient: gradient.new_full(gradient.shape, float(scale)))
    return original(engine, loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)


def _skip_on_mps(original: Callable[..., None], optimizer: Any) -> None:
    # The real first step makes the state instead.
    if not any(parameter.is_mps for group in optimizer.fp16_groups for parameter in group):
        original(optimizer)


_EMPTY_STEP = (
    "With fp16 or bf16 and no ZeRO, a step on zero gradients is taken before training. It decays the weights "
    "and puts Adam's bias correction one step ahead."
)
_UNTIL_LAZY = "These optimizers make their state without a step, as ZeRO's do."


@patch(
    "deepspeed.runtime.fp16.fused_optimizer:FP16_Optimizer.initialize_optimizer_states",
    why=_EMPTY_STEP,
    remove_when=_UNTIL_LAZY,
)
def no_empty_first_step(original: Callable[..., None], optimizer: Any) -> None:
    _skip_on_mps(original, optimizer)


@patch(
    "deepspeed.runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer.initialize_optimizer_states",
    why=_EMPTY_STEP,
    remove_when=_UNTIL_LAZY,
)
def no_empty_first_step_unfused(original: Callable[..., None], optimizer: Any) -> None:
    _skip_on_mps(original, optimizer)
