"""The `cpu_adam` op. The functions and their argument orders are those that `DeepSpeedCPUAdam` calls."""

import math
from typing import NoReturn

import torch

from ds_mps.errors import ConfigError
from ds_mps.kernels.host.pieces import float32_pieces

_decoupled_decay: dict[int, bool] = {}


def create_adam(
    optimizer_id: int,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    adamw_mode: bool = True,
    should_log: bool = False,
) -> None:
    """Only the mode is kept: every other setting comes again with each update."""
    _decoupled_decay[optimizer_id] = adamw_mode


def destroy_adam(optimizer_id: int) -> None:
    _decoupled_decay.pop(optimizer_id, None)


def adam_update_scaled_copy(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    param: torch.Tensor,
    grad: torch.Tensor,
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
    grad_scale: float = 1.0,
    param_copy: torch.Tensor | None = None,
) -> None:
    """Take one step with `grad * grad_scale`, leaving `grad` as it is, then fill `param_copy`."""
    fused = torch._fused_adamw_ if _decoupled_decay[optimizer_id] else torch._fused_adam_
    # The kernel always divides by 1 - beta**step, which is 1 after infinitely many steps.
    steps = [torch.tensor(float(step) if bias_correction else math.inf, dtype=torch.float32, device="cpu")]
    pieces = float32_pieces(grad, param, exp_avg, exp_avg_sq, grad_scale=float(grad_scale), single_pass=True)
    for g, p, m, v in pieces:
        fused(
            [p],
            [g],
            [m],
            [v],
            [],
            steps,
            lr=float(lr),
            beta1=float(beta1),
            beta2=float(beta2),
            weight_decay=float(weight_decay),
            eps=float(eps),
            amsgrad=False,
            maximize=False,
        )
    if param_copy is not None:
        param_copy.copy_(param)


# DeepSpeed's three entry points differ only in how many trailing arguments they take.
adam_update = adam_update_scaled = adam_update_scaled_copy


def adam_rollback(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    param: torch.Tensor,
    grad: torch.Tensor,
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
) -> None:
    """Undo, up to rounding, the `adam_update` that was given the same arguments."""
    if beta1 == 0 or beta2 == 0:
        raise ConfigError("An Adam step with a beta of 0 forgets the old state, so it cannot be rolled back.")
    first, second = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1.0, 1.0)
    for g, p, m, v in float32_pieces(grad, param, exp_avg, exp_avg_sq):
        p.addcdiv_(m, (v / second).sqrt_().add_(eps), value=lr / first)
        if _decoupled_decay[optimizer_id]:
            p.div_(1 - lr * weight_decay)
        else:
            g = g.add(p, alpha=weight_decay)
        m.sub_(g, alpha=1 - beta1).div_(beta1)
        # Rounding can leave a value just below zero, whose root would be NaN in the next step.
        v.addcmul_(g, g, value=beta2 - 1).div_(beta2).clamp_(min=0)


def adam_copy_supported() -> bool:
    return True


def adam_grad_scale_supported() -> bool:
    return True


def adam_block_numel() -> int:
    """Pieces cut at multiples of this are vectorised, and so rounded, as the whole tensor would be."""
    return 64


def zenflow_adam_ctrl_size() -> NoReturn:
    """The first call that ZenFlow makes for its optimizer process."""
    raise ConfigError(
        "ZenFlow's overlap_step runs the optimizer in a process that needs Linux's shared semaphores, which "
        'macOS lacks. Set "overlap_step": false under "zenflow".'
    )
