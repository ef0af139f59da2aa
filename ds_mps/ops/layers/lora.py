"""`base(x) + scale * x @ A.T @ B.T`, with each sum done by the matrix product that feeds it.

Checkpointing stops recomputing at the last tensor that a block saves. So the adapter saves all it needs
before the base layer runs, and a block's last large product is never recomputed. That takes two autograd
nodes: `_Adapter` before the base layer, which owns the gradients, and `_Sum` after it, which saves nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from ds_mps.device.first_use import checked_once, passes
from ds_mps.errors import DsMpsError
from ds_mps.kernels.kernel import sample_values
from ds_mps.ops.comparison import assert_same_with_gradients, on_both
from ds_mps.ops.contexts import is_in_selective_checkpoint
from ds_mps.ops.layers.conditions import has_saved_tensor_hooks

_EDITED = (
    "The input of a LoRA layer was changed in place before the backward pass, which needs it. "
    "Write `x = x + y` in place of `x += y`, or set DS_MPS_FUSED_LAYERS=0."
)


def adapted(
    base: Callable[[Tensor], Tensor], x: Tensor, dropped: Tensor, a: Tensor, b: Tensor, scale: float
) -> Tensor:
    """`dropped` is the adapter's input, which may be `x` itself. It has the dtype of `a` and `b`."""
    rows = x.reshape(-1, x.shape[-1])
    is_shared = dropped is x and x.requires_grad
    adapter_rows = rows if dropped is x else dropped.reshape(rows.shape)
    if torch.is_grad_enabled():
        update, low_rank, passed_on = _Adapter.apply(adapter_rows, a, b, scale, is_shared, None)
        return _Sum.apply(base(passed_on if is_shared else rows), update, low_rank, b, x.shape)
    return _unflattened(_add_product(base(rows), _scaled(F.linear(adapter_rows, a), scale), b), x.shape)


def adapted_frozen(weight: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """For a base layer that is only a frozen `weight`. All have one dtype, and there is no dropout.

    Here the large product does each sum, and reads the other term while it is busy with arithmetic.
    """
    rows = x.reshape(-1, x.shape[-1])
    if torch.is_grad_enabled():
        update, low_rank, _ = _Adapter.apply(rows, a, b, scale, False, weight)
        return _FrozenSum.apply(update, low_rank, b, rows.detach(), weight, x.shape)
    update = F.linear(_scaled(F.linear(rows, a), scale), b)
    return _unflattened(_add_base_product(update, rows, weight.t()), x.shape)


def _unflattened(rows: Tensor, input_shape: torch.Size) -> Tensor:
    """Autograd refuses some edits of a view, and PEFT's result is none. Edits still count against `rows`."""
    result = rows.view(*input_shape[:-1], -1)
    # A selective checkpoint may keep our last product, and would then refuse an edit of it.
    return result.clone() if is_in_selective_checkpoint() else result.detach()


def _add_base_product(term: Tensor, rows: Tensor, matrix: Tensor) -> Tensor:
    return torch.addmm(term, rows, matrix)


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    """Not addmm's `alpha`, which a device may round to the matrices' dtype."""
    return tensor if scale == 1 else tensor * scale


def _add_product(result: Tensor, low_rank: Tensor, b: Tensor) -> Tensor:
    if result.dtype == b.dtype:
        return torch.addmm(result, low_rank, b.t())
    return (result + F.linear(low_rank, b)).to(result.dtype)  # A 4-bit layer answers in its input's dtype.


class _Adapter(torch.autograd.Function):
    """Its first result holds no values. It stands for the adapter's update, and receives its gradient.

    An input that the base layer shares passes through, so that its two gradients meet in one `addmm`.
    Given the base layer's frozen `weight`, it works out that layer's share of the gradient itself.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, b: Tensor, scale: float, is_shared: bool, weight: Tensor | None
    ) -> Any:
        low_rank = _scaled(F.linear(x, a), scale)
        ctx.save_for_backward(x, a, b, low_rank, weight)
        ctx.mark_non_differentiable(low_rank)
        ctx.set_materialize_grads(False)
        ctx.scale, ctx.edits = scale, None
        if has_saved_tensor_hooks() and not x.is_inference():  # Autograd then checks for no edits itself.
            ctx.edits, ctx.version = x.detach(), x._version
            ctx.edits.data = x.new_empty(0)  # It still counts the edits of `x`, but holds no memory.
        return x.new_empty_strided((x.shape[0], b.shape[0]), (0, 0)), low_rank, x if is_shared else None

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None, grad_x: Tensor | None) -> Any:
        if grad is None:
            return grad_x, None, None, None, None, None
        x, a, b, low_rank, weight = ctx.saved_tensors
        if ctx.edits is not None and ctx.version not in (ctx.edits._version, x._version) and x._version:
            raise DsMpsError(_EDITED)
        if torch.is_grad_enabled():  # A second derivative needs to know where it came from.
            low_rank = _scaled(F.linear(x, a), ctx.scale)
        wants_x, wants_a, wants_b = ctx.needs_input_grad[:3]
        grad_low_rank = _scaled(grad.mm(b), ctx.scale)
        if wants_x and weight is not None:
            grad_x = _add_base_product(grad_low_rank.mm(a), grad, weight)
        elif wants_x:
            grad_x = grad_low_rank.mm(a) if grad_x is None else torch.addmm(grad_x, grad_low_rank, a)
        grad_a = grad_low_rank.t().mm(x) if wants_a else None
        return grad_x, grad_a, grad.t().mm(low_rank) if wants_b else None, None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, result: Tensor, update: Tensor, low_rank: Tensor, b: Tensor, input_shape: torch.Size
    ) -> Tensor:
        return _unflattened(_add_product(result, low_rank, b), input_shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad = grad.reshape(-1, grad.shape[-1])
        return grad, grad, None, None, None


class _FrozenSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        update: Tensor,
        low_rank: Tensor,
        b: Tensor,
        x: Tensor,
        weight: Tensor,
        input_shape: torch.Size,
    ) -> Tensor:
        return _unflattened(_add_base_product(F.linear(low_rank, b), x, weight.t()), input_shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.reshape(-1, grad.shape[-1]), None, None, None, None, None


def is_trusted(x: Tensor, dtype: torch.dtype) -> bool:
    if isinstance(x, FakeTensor):  # It has no values to get wrong.
        return True
    return passes(problem(dtype), "Lean LoRA", instead="PEFT's slower layers are used")


@checked_once
def problem(dtype: torch.dtype) -> None:
    shapes = [(2, 5, 24), (40, 24), (4, 24), (40, 4)]
    ours, theirs = on_both(
        [sample_values(torch.Size(x).numel(), dtype, seed).view(x) for seed, x in enumerate(shapes)]
    )
    x, weight, a, b = ours
    results = [
        adapted(lambda rows: F.linear(rows, weight.detach()), x, x, a, b, 0.75),
        adapted_frozen(weight.detach(), x, a, b, 0.75),
    ]
    trained = [x, a, b]
    x, weight, a, b = theirs
    for result in results:
        assert_same_with_gradients(result, trained, F.linear(x, weight + 0.75 * b @ a), [x, a, b])
