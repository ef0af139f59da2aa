"""`scaled_dot_product_attention`, whose body on Linux knows nothing of mps. It takes a Mac's routes.

Up to torch 2.15, a call that needs a gradient takes the math path, which keeps the whole fp32 score matrix.
Any other call goes to Metal kernels, which refuse dropout. From 2.16, dropout takes the math path, and the
rest has a fused forward pass and a backward pass that builds the whole matrix.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from ds_mps.emulator import library

RELEASE = (2, library.torch_minor())  # Tests may set another.
# Before 2.16, other head sizes go to a graph that holds the whole matrix.
_FUSED_HEAD_SIZES = (32, 64, 72, 80, 96, 128, 256)


def _route(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    if RELEASE >= (2, 16):
        is_fused = not dropout_p and torch.backends.cuda.mem_efficient_sdp_enabled()
    elif dropout_p and not needs_gradient:
        raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")
    else:
        is_fused = not needs_gradient and query.shape[-1] in _FUSED_HEAD_SIZES
    with torch._C._DisableAutocast():  # It has cast the arguments already.
        if is_fused and _host_can_fuse(query, key, value, attn_mask, is_causal, options):
            return _Fused.apply(query, key, value, attn_mask, is_causal, options)
        return _math(query, key, value, attn_mask, dropout_p, is_causal, **options)


def _math(*args: Any, **options: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **options)[0]


def _host_can_fuse(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, options: dict[str, Any]
) -> bool:
    """The CPU's flash kernel stands in for Metal's. For the rest, only the memory is unlike a Mac's."""
    return (
        all(
            type(x) is Tensor and x.dim() == 4 and x.numel() and x.stride(-1) == 1
            for x in (query, key, value)
        )
        and key.shape == value.shape
        and query.shape[::3] == key.shape[::3]
        and (
            query.shape[1] % key.shape[1] == 0
            if options.get("enable_gqa")
            else query.shape[1] == key.shape[1]
        )
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad and not is_causal))
        and not torch._C._are_functorch_transforms_active()
    )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        query, key, value, mask, ctx.is_causal, ctx.options = args
        ctx.save_for_backward(query, key, value, mask)
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output = flash(query, key, value, 0.0, ctx.is_causal, attn_mask=mask, scale=ctx.options.get("scale"))[
            0
        ]
        return output.contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, mask = ctx.saved_tensors
        inputs = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad(), torch._C._DisableAutocast():
            output = _math(*inputs, mask, 0.0, ctx.is_causal, **ctx.options)
        return *torch.autograd.grad(output, inputs, grad), None, None, None


def register(aten: torch.library.Library) -> None:
    library.load().emu_run_on_host(b"_scaled_dot_product_flash_attention_for_cpu")
    linux_body = torch.library.get_kernel("aten::scaled_dot_product_attention", "CPU")

    def body(keys: torch.DispatchKeySet, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if query.is_mps:
            return _route(query, *args, **kwargs)
        return linux_body.call_boxed(keys, query, *args, **kwargs)

    # One composite kernel for all devices, as on a Mac, which leaves the MPS keys free for others.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About overriding a kernel.
        aten.impl("scaled_dot_product_attention", body, "CompositeImplicitAutograd", with_keyset=True)
