"""Warns, before an engine allocates anything, of model states that cannot fit."""

from typing import Any

from ds_mps.device import memory
from ds_mps.diloco.options import from_deepspeed_config
from ds_mps.estimate.footprint import FP32, Place, Setup, in_words, model_states
from ds_mps.log import warn_once


def _optimizer_states(engine: Any) -> int:
    """Numbers kept for each parameter. An optimizer that we do not know counts as keeping none."""
    optimizer = engine.client_optimizer
    name = (type(optimizer).__name__ if optimizer is not None else engine.optimizer_name() or "").lower()
    if "8bit" in name:
        return 0
    if "adam" in name or "lamb" in name:
        return 2
    if name == "sgd":
        options = optimizer.defaults if optimizer is not None else engine.optimizer_params() or {}
        return 1 if options.get("momentum") else 0
    return 1 if any(kind in name for kind in ("lion", "adagrad", "muon", "rmsprop")) else 0


def _count(parameters: Any) -> int:
    # Under zero.Init a parameter is empty, and ds_numel is its true size.
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in parameters)


def _place(offload: Any) -> Place:
    return "none" if offload is None else getattr(offload.device, "value", offload.device)


def setup_of(engine: Any, model: Any) -> Setup:
    config, optimizer = engine._config, engine.client_optimizer
    parameters = list(model.parameters())
    if hasattr(optimizer, "param_groups"):
        optimized = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    else:
        optimized = parameters if optimizer is not None or engine.optimizer_name() else []
    trained = _count(parameter for parameter in optimized if parameter.requires_grad)
    width = 2 if engine.fp16_enabled() or engine.bfloat16_enabled() else FP32
    stage = int(engine.zero_optimization_stage())
    narrow_master = engine.fp16_master_weights_and_gradients() or engine.bf16_master_weights_and_gradients()
    diloco = from_deepspeed_config(config._param_dict)
    return Setup(
        frozen=max(0, _count(parameters) - trained),
        trained=trained,
        stage=stage,
        width=min(width, max(parameters, key=lambda parameter: _count([parameter])).element_size()),
        ranks=1 if diloco else int(config.world_size),
        optimizer_states=_optimizer_states(engine),
        optimizer_offload=_place(config.zero_config.offload_optimizer) if stage else "none",
        parameter_offload=_place(config.zero_config.offload_param) if stage == 3 else "none",
        master_width=2 if narrow_master else FP32,
        state_width=2 if engine.bf16_optimizer_states() else FP32,
        outer_width=diloco.state_bytes if diloco else 0,
    )


def warn_if_too_big(engine: Any, model: Any) -> None:
    if not _count(model.parameters()):
        return
    setup = setup_of(engine, model)
    needed, budget = model_states(setup), memory.budget()
    if needed <= budget:
        return
    offloads_to_cpu = "cpu" in (setup.optimizer_offload, setup.parameter_offload)
    warn_once(
        f"The model states alone (weights, gradients and optimizer) need {in_words(needed)} on this rank "
        f"with ZeRO stage {setup.stage}, which is {in_words(needed - budget)} more than its budget of "
        f"{in_words(budget)}. macOS may swap heavily, or kill the job with no traceback. "
        + ("CPU offload frees nothing, since CPU and GPU share one memory. " if offloads_to_cpu else "")
        + f"Run `ds-mps estimate {setup.frozen + setup.trained}` to see what fits: a higher stage, more "
        "Macs, LoRA or SSD offload."
    )
