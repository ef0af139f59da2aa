"""Optimizers written straight from their formulas, in float64 on the CPU."""

import torch


class Optimizer(torch.optim.Optimizer):
    """Steps `parameters` with one of the formulas below."""

    def __init__(self, parameters, formula, options):
        super().__init__(parameters, {})
        self.formula, self.options = formula, options

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.copy_(self.formula(p.double(), p.grad.double(), self.state[p], **self.options))


def adam(p, g, state, lr, betas, eps, weight_decay, adam_w_mode=True, bias_correction=True):
    if not adam_w_mode:
        g = g + weight_decay * p
    m, v = _moments(g, state, betas)
    if bias_correction:
        m, v = m / (1 - betas[0] ** state["step"]), v / (1 - betas[1] ** state["step"])
    return p - lr * (m / (v.sqrt() + eps) + (weight_decay * p if adam_w_mode else 0))


def lion(p, g, state, lr, betas, weight_decay):
    m = state.get("exp_avg", 0)
    state["exp_avg"] = betas[1] * m + (1 - betas[1]) * g
    return p - lr * ((betas[0] * m + (1 - betas[0]) * g).sign() + weight_decay * p)


def lamb(p, g, state, lr, betas, eps, weight_decay, bias_correction=True, eps_inside_sqrt=False):
    """With `bias_correction`, DeepSpeed's variant, which corrects the step size."""
    m, v = _moments(g, state, betas)
    update = m / ((v + eps).sqrt() if eps_inside_sqrt else v.sqrt() + eps) + weight_decay * p
    ratio = (p.norm() / update.norm()).clamp(0.01, 10) if p.any() and update.any() else 1
    if bias_correction:
        lr = lr * (1 - betas[1] ** state["step"]) ** 0.5 / (1 - betas[0] ** state["step"])
    return p - lr * ratio * update


def adagrad(p, g, state, lr, eps, weight_decay):
    g = g + weight_decay * p
    state["sum"] = state.get("sum", 0) + g * g
    return p - lr * g / (state["sum"].sqrt() + eps)


def muon(p, g, state, lr, momentum, weight_decay, betas, eps):
    """Muon for matrices, and AdamW for the rest."""
    if p.dim() < 2:
        return adam(p, g, state, lr, betas, eps, weight_decay)
    state["momentum"] = momentum * state.get("momentum", 0) + (1 - momentum) * g
    update = momentum * state["momentum"] + (1 - momentum) * g
    # Newton-Schulz applies one polynomial to each singular value.
    left, values, right = torch.linalg.svd(update / (update.norm() + 1e-7), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return p - lr * (max(1, p.shape[0] / p.shape[1]) ** 0.5 * (left * values) @ right + weight_decay * p)


def _moments(g, state, betas):
    state["step"] = state.get("step", 0) + 1
    state["exp_avg"] = betas[0] * state.get("exp_avg", 0) + (1 - betas[0]) * g
    state["exp_avg_sq"] = betas[1] * state.get("exp_avg_sq", 0) + (1 - betas[1]) * g * g
    return state["exp_avg"], state["exp_avg_sq"]
