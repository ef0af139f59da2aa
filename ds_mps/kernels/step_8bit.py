"""An optimizer step on 8-bit moments, in bitsandbytes' blockwise format."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_mps.kernels.kernel import MetalKernel, sample_values
from ds_mps.kernels.shader import Shader, Sized

BLOCK = 256
_CODES, _LANES = 256, 16


class Rule(IntEnum):
    """Numbered as in the Metal file. From MOMENTUM on, weight decay is added to the gradient."""

    ADAM = 0  # keeps the mean gradient and the mean square
    ADEMAMIX = 1  # keeps those and a slower mean gradient
    LION = 2  # This and the rest keep one moment.
    MOMENTUM = 3
    RMSPROP = 4
    ADAGRAD = 5


class Moment(NamedTuple):
    """Element `i` stands for `map[codes[i]] * scales[i // BLOCK]`. The map ascends, within -1 to 1."""

    codes: Tensor
    scales: Tensor
    map: Tensor

    def read(self) -> Tensor:
        values = _in_blocks(self.map[self.codes.int()]) * self.scales[:, None]
        return values.view(-1)[: len(self.codes)]

    def write(self, values: Tensor) -> None:
        blocks = _in_blocks(values)
        self.scales.copy_(blocks.abs().amax(1))
        scaled = blocks / self.scales.clamp(min=torch.finfo(torch.float32).tiny)[:, None]
        midpoints = (self.map[:-1] + self.map[1:]) / 2
        self.codes.copy_(torch.bucketize(scaled.view(-1)[: len(values)], midpoints, out_int32=True))


class StepOptions(NamedTuple):
    rule: Rule
    step: int
    lr: float
    beta1: float
    beta2: float
    beta3: float
    alpha: float
    eps: float
    weight_decay: float
    grad_scale: float

    def first_moment_weights(self) -> tuple[float, float]:
        """How much of the old moment is kept, and how much of the gradient or its square is taken."""
        if self.rule == Rule.MOMENTUM:
            return self.beta1 if self.step > 1 else 0.0, 1.0
        return (1.0, 1.0) if self.rule == Rule.ADAGRAD else (self.beta1, 1 - self.beta1)

    def corrections(self) -> tuple[float, float]:
        return 1 - self.beta1**self.step, math.sqrt(1 - self.beta2**self.step)


class Step8bit(MetalKernel):
    """Takes flat, contiguous tensors."""

    SOURCE = Path(__file__).with_suffix(".metal")

    def launch(
        self, shader: Shader, param: Tensor, grad: Tensor, moments: Sequence[Moment], options: StepOptions
    ) -> None:
        count, blocks = len(param), math.ceil(len(param) / BLOCK)
        lane_sizes = param.new_empty(len(moments), blocks, _LANES, dtype=torch.float32)
        arguments: dict[str, Any] = {
            "param": Sized(param, count),
            "grad": Sized(grad, count),
            "lane_sizes": Sized(lane_sizes, lane_sizes.numel()),
            "count": count,
            "moments": len(moments),
            "decay_factor": 1 - options.lr * options.weight_decay,
        }
        for name in ("rule", "lr", "alpha", "eps", "weight_decay", "grad_scale"):
            arguments[name] = getattr(options, name)
        # Metal needs every buffer bound, so the first moment stands in for those that a rule lacks.
        for number, moment in enumerate([*moments, moments[0], moments[0]][:3], start=1):
            arguments[f"codes{number}"] = Sized(moment.codes, count)
            arguments[f"scales{number}"] = Sized(moment.scales, blocks)
            arguments[f"map{number}"] = Sized(moment.map, _CODES)
        # Subtracted here, in float64: in float32, 1 - 0.9999 has only four good digits.
        arguments["keep1"], arguments["take1"] = options.first_moment_weights()
        arguments["keep2"], arguments["take2"] = options.beta2, 1 - options.beta2
        arguments["keep3"], arguments["take3"] = options.beta3, 1 - options.beta3
        arguments["correction1"], arguments["correction2"] = options.corrections()

        for apply in (0, 1):
            shader.launch("step_8bit", blocks * _LANES, apply=apply, **arguments)
        for moment, sizes in zip(moments, lane_sizes.amax(2), strict=True):
            moment.scales.copy_(sizes)

    def reference(self, param: Tensor, grad: Tensor, moments: Sequence[Moment], options: StepOptions) -> None:
        weight, grad = param.float(), grad.float() * options.grad_scale
        values = [moment.read() for moment in moments]
        if options.rule >= Rule.MOMENTUM:
            grad.add_(weight, alpha=options.weight_decay)
        else:
            weight = weight * (1 - options.lr * options.weight_decay)
        param.copy_(weight - options.lr * _advance(values, grad, options))
        for moment, value in zip(moments, values, strict=True):
            moment.write(value)

    def samples(self, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
        # Codes must agree exactly. A test holds these seeds' values clear of the midpoints between codes,
        # where a GPU's fused multiply-add could tip one.
        count = BLOCK + 21
        for rule in Rule:
            param, grad = (sample_values(count, dtype, seed) for seed in (40 + rule, 46 + rule))
            lowest = {Rule.ADAM: [-1, 0], Rule.ADEMAMIX: [-1, 0, -1], Rule.RMSPROP: [0], Rule.ADAGRAD: [0]}
            moments = [
                Moment(
                    sample_values(count, torch.uint8, 52 + seed, low=0, high=_CODES),
                    sample_values(2, torch.float32, 40 + seed, low=0.5),
                    torch.linspace(low, 1, _CODES, dtype=torch.float32),
                )
                for seed, low in enumerate(lowest.get(rule, [-1]))
            ]
            yield param, grad, moments, StepOptions(rule, 2, 0.25, 0.5, 0.75, 0.875, 0.5, 0.125, 0.5, 0.75)


def _advance(moments: list[Tensor], grad: Tensor, options: StepOptions) -> Tensor:
    """Bring the moments up to date in place, and return the update before the learning rate."""
    first, (keep, take) = moments[0], options.first_moment_weights()
    if options.rule == Rule.LION:
        direction = (keep * first + take * grad).sign_()
        first.mul_(options.beta2).add_(grad, alpha=1 - options.beta2)
        return direction
    if options.rule in (Rule.RMSPROP, Rule.ADAGRAD):
        first.mul_(keep).addcmul_(grad, grad, value=take)
        return grad / (first.sqrt() + options.eps)
    first.mul_(keep).add_(grad, alpha=take)
    if options.rule == Rule.MOMENTUM:
        return first
    correction1, correction2 = options.corrections()
    mean = first / correction1
    square = moments[1].mul_(options.beta2).addcmul_(grad, grad, value=1 - options.beta2)
    if options.rule == Rule.ADEMAMIX:
        mean += options.alpha * moments[2].mul_(options.beta3).add_(grad, alpha=1 - options.beta3)
    return mean / (square.sqrt() / correction2 + options.eps)


def _in_blocks(values: Tensor) -> Tensor:
    return torch.cat([values, values.new_zeros(-len(values) % BLOCK)]).view(-1, BLOCK)


step_8bit = Step8bit()
