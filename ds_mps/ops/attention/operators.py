"""Joins the two passes for autograd: as plain operators, or opaque to whatever would keep the tiles."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

from ds_mps.ops.attention import fused, layouts, masks, outlines, tiles
from ds_mps.ops.attention.outlines import Source
from ds_mps.ops.attention.tiles import Inputs, Options
from ds_mps.ops.contexts import (
    device_random_state,
    is_in_selective_checkpoint,
    random_state,
    without_autocast,
)

_CACHE_TAG = "+ds_mps.tiled_attention"


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options, use_fused: bool
) -> Tensor:
    """With one of torch's own masks."""
    is_compiling = torch.compiler.is_compiling() or torch._guards.TracingContext.try_get()
    # A selective checkpoint that saves matrix products would otherwise keep every tile.
    is_opaque = is_compiling or get_proxy_mode() or is_in_selective_checkpoint()
    source = Source(mask)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, key, value, mask)):
        # The backward pass reads the inputs again, and by then the script may have changed them. torch
        # allows that wherever it keeps tensors of its own instead: always on its math path, and for a
        # boolean mask on its fused path too. Those we copy, unless we keep the mask's outline.
        is_math = not use_fused or (mask is not None and mask.requires_grad)
        if is_math:
            query, key, value = (x.clone() for x in (query, key, value))
        if mask is not None and (is_opaque if mask.dtype == torch.bool else is_math):
            # Each element of a learned mask gets a gradient, even those that share their memory.
            mask = (mask if is_compiling or mask.requires_grad else masks.compact(mask)).clone()
    if not is_opaque:
        return _Eager.apply(query, key, value, mask, None, options, use_fused, source)
    # A compiler would unroll hundreds of tiles, and could keep them all for the backward pass.
    # Compiled graphs are cached on disk by their Python code, which is the same with tiles and without.
    if is_compiling and _CACHE_TAG not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _CACHE_TAG
    operator = _opaque_with_dropout if options.dropout_p else _opaque
    return operator(query, key, value, mask, *options[:4], use_fused)[0]


def attend_in_ranges(inputs: Inputs, options: Options, use_fused: bool, source: Source | None) -> Tensor:
    """With ranges or no mask. Without a source the host never reads them, and every block is computed."""
    with _disable_current_modes() if is_in_selective_checkpoint() else contextlib.nullcontext():
        return _Eager.apply(*inputs, options, use_fused, source)


def _outline(inputs: Inputs, options: Options) -> Tensor | None:
    """An additive mask that is learned, or has heads of its own, is a bias and seldom sparse.

    A reentrant checkpoint's first pass cannot tell what is learned, and dropout needs the same tiles in both.
    """
    mask = inputs.mask
    if mask is None:
        return None
    if mask.is_floating_point() and (
        mask.requires_grad or options.dropout_p or masks.compact(mask).shape[1] > 1
    ):
        return None
    return masks.outline_of(mask, inputs.key.shape[2], options.tile_bytes)


def _with_outline(inputs: Inputs, outline: Tensor | None) -> Inputs:
    """An additive mask stays. Any other has nothing that its outline lacks."""
    is_additive = inputs.mask is not None and inputs.mask.is_floating_point()
    return inputs if is_additive else inputs._replace(mask=outline)


def _layout(inputs: Inputs, options: Options, outline: Tensor | None) -> layouts.Layout:
    (batch, heads, queries, _), (_, key_heads, keys, _) = inputs.query.shape, inputs.key.shape
    sizes = layouts.Sizes(batch, key_heads, heads // key_heads, queries, keys, options.tile_bytes)
    if outline is None or not masks.has_values(outline):
        return layouts.plan(sizes, layouts.without_mask(sizes, options.is_causal))
    return layouts.plan(sizes, outlines.blocks_seen(outline, layouts.block_size(options.tile_bytes)))


def _forward(
    inputs: Inputs, options: Options, use_fused: bool, source: Source | None
) -> tuple[Tensor, Tensor | None]:
    """The output, and the mask's outline."""

    def work(outline: Tensor | None) -> Tensor:
        layout = _layout(inputs, options, None if source is None else outline)
        with without_autocast(inputs.query.device):
            return (fused if use_fused else tiles).forward(_with_outline(inputs, outline), options, layout)

    outline = _outline(inputs, options)
    if source is None or outline is None or not masks.has_values(outline):
        return work(outline), outline
    return outlines.run_with(outline, source, work, may_repeat=not options.dropout_p)


def _backward(
    grad_output: Tensor,
    state: Tensor,
    inputs: Inputs,
    options: Options,
    layout: layouts.Layout,
    learns_mask: bool,
) -> list[Tensor | None]:
    with without_autocast(grad_output.device), _replaying(grad_output.device, state):
        return tiles.backward(grad_output, inputs, options, layout, learns_mask)


def _state_for(query: Tensor, dropout_p: float) -> Tensor:
    """The random state from which the backward pass draws the same dropout."""
    if dropout_p and not query.is_meta:
        return device_random_state(query.device)
    return torch.empty(0, dtype=torch.uint8, device="cpu")


@contextlib.contextmanager
def _replaying(device: torch.device, state: Tensor) -> Iterator[None]:
    with random_state(device, state) if state.numel() else contextlib.nullcontext():
        yield


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        inputs, (options, use_fused, source) = Inputs(*args[:5]), args[5:]
        # The state is not among the saved tensors, which offloading hooks may bring back on the device.
        ctx.options, ctx.state = options, _state_for(inputs.query, options.dropout_p)
        output, outline = _forward(inputs, options, use_fused, source)
        ctx.save_for_backward(*_with_outline(inputs, outline), None if source is None else outline)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, outline = ctx.saved_tensors
        inputs, learns_mask = Inputs(*tensors), ctx.needs_input_grad[3]
        layout = _layout(inputs, ctx.options, outline)
        return *_backward(grad_output, ctx.state, inputs, ctx.options, layout, learns_mask), None, None, None


def _opaque_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    tile_bytes: int,
    use_fused: bool,
) -> tuple[Tensor, Tensor]:
    state, options = _state_for(query, dropout_p), Options(dropout_p, is_causal, scale, tile_bytes)
    with torch.no_grad():
        return _forward(Inputs(query, key, value, mask), options, use_fused, Source(mask))[0], state


@torch.library.custom_op("ds_mps::tiled_attention_backward", mutates_args=())
def _opaque_backward(
    grad_output: Tensor,
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    tile_bytes: int,
    learns_mask: bool,
) -> list[Tensor]:
    inputs, options = Inputs(query, key, value, mask), Options(dropout_p, is_causal, scale, tile_bytes)

    def work(outline: Tensor | None) -> list[Tensor]:
        layout = _layout(inputs, options, outline)
        grads = _backward(grad_output, state, _with_outline(inputs, outline), options, layout, learns_mask)
        return [grad for grad in grads if grad is not None]

    outline = None if learns_mask else _outline(inputs, options)
    with torch.no_grad():
        if outline is None:
            return work(None)
        return outlines.run_with(outline, Source(mask), work, may_repeat=True)[0]


@_opaque_backward.register_fake
def _shapes_of_gradients(grad_output: Tensor, state: Tensor, *args: Any) -> list[Tensor]:
    mask, learns_mask = args[3], args[-1]
    grads = [x.new_empty(x.shape) for x in args[:3]]
    return [*grads, mask.new_empty(mask.shape, dtype=torch.float32)] if learns_mask else grads


def _define_opaque(name: str, *tags: torch.Tag) -> torch.library.CustomOpDef:
    operator = torch.library.custom_op(f"ds_mps::{name}", _opaque_forward, mutates_args=(), tags=tags)

    @operator.register_fake
    def shapes(query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout_p: float, *_: Any) -> Any:
        state = torch.empty(_state_for(query, dropout_p).shape, dtype=torch.uint8, device="cpu")
        return query.new_empty(*query.shape[:-1], value.shape[-1]), state

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(output[1], *inputs[:4])
        ctx.options = inputs[4:-1]

    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = _opaque_backward(grad_output, *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[3])
        return *grads, *[None] * (9 - len(grads))

    operator.register_autograd(backward, setup_context=save)
    return operator


_opaque = _define_opaque("tiled_attention")
# The tag keeps a compiler from merging two such calls, or repeating one with other random numbers.
_opaque_with_dropout = _define_opaque("tiled_attention_with_dropout", torch.Tag.nondeterministic_seeded)
