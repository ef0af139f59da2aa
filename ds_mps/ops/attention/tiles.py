"""The two passes of attention, one tile of the score matrix at a time.

A tile holds some query rows of some heads, against every key that those rows may see. Whole rows let the
backward pass rebuild a tile from the inputs alone. The query heads that share a key head are stacked as
the rows of one matrix. Sums over tiles, and the softmax, are in fp32.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_mps.device.products import dtype_for_tiles
from ds_mps.kernels.softmax import Logits, Softmax, differentiable, tile_softmax
from ds_mps.ops.attention import layouts, masks
from ds_mps.ops.attention.layouts import Band, Layout

# On an M1 or M2, `bmm` gives wrong sums of 32,767 terms or more (reported: pytorch/pytorch#195163).
_MOST_TERMS = 2**14


class Options(NamedTuple):
    dropout_p: float
    is_causal: bool
    scale: float
    tile_bytes: int
    softcap: float = 0.0


class Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None  # in any form of `masks` but the boolean one
    sinks: Tensor | None = None


def forward(inputs: Inputs, options: Options, layout: Layout) -> Tensor:
    query, key, value, *_ = inputs
    output = query.new_empty(*query.shape[:-1], value.shape[-1])
    tiling = _Tiling(inputs, options)
    for sequences, bands in layout:
        matrices = [tiling.matrices_of(x, sequences) for x in (key, value)]
        for tile, queries, keys, values in tiling.tiles(sequences, bands, [query], matrices, output):
            scores = torch.bmm(queries, keys.mT)
            weights = tile.softmax(scores).weights.view(scores.shape)
            if options.dropout_p:
                weights = weights.mul_(_dropout_factors(weights, options.dropout_p))
            tile.write(output, _product(weights, values))
            del scores, weights  # Before the next tile is allocated.
    return output


def backward(
    grad_output: Tensor, inputs: Inputs, options: Options, layout: Layout, learns_mask: bool
) -> list[Tensor | None]:
    """A gradient for each input. With dropout, the random state must be what `forward` started from."""
    query, key, value, mask, sinks = inputs
    grad_query, grad_key, grad_value = (x.new_empty(x.shape) for x in (query, key, value))
    grad_mask = _zero_sums(mask) if learns_mask and mask is not None else None
    grad_sinks = None if sinks is None else _zero_sums(sinks)
    tiling = _Tiling(inputs, options)
    for sequences, bands in layout:
        matrices = [tiling.matrices_of(x, sequences) for x in (key, value)]
        grad_keys, grad_values = map(_zero_sums, matrices)
        tiles = tiling.tiles(sequences, bands, [query, grad_output], matrices, grad_query)
        for tile, queries, grad_rows, keys, values in tiles:
            weights, grad = torch.bmm(queries, keys.mT), torch.bmm(grad_rows, values.mT)
            factors = _dropout_factors(weights, options.dropout_p) if options.dropout_p else None
            grad = grad if factors is None else grad.mul_(factors)
            result = tile.softmax(weights, grad, options.scale if grad_mask is None else 1.0)
            assert result.grad_scores is not None
            weights, grad = result.weights.reshape(grad.shape), result.grad_scores.reshape(grad.shape)
            if grad_sinks is not None and result.grad_sinks is not None:
                grad_sinks[tile.heads].add_(result.grad_sinks.sum((0, 2)))
            del result
            if grad_mask is not None:
                tile.add_to_mask(grad_mask, grad)
                grad = grad * options.scale
            weights = weights if factors is None else (weights * factors).to(weights.dtype)
            tile.add_to_keys(grad_values, _product(weights.mT, grad_rows))
            tile.add_to_keys(grad_keys, _product(grad.mT, queries))
            tile.write(grad_query, _product(grad, keys))
            del weights, grad, factors
        for whole, sums in ((grad_key, grad_keys), (grad_value, grad_values)):
            whole[sequences] = sums.unflatten(0, (-1, key.shape[1]))
    return [grad_query, grad_key, grad_value, grad_mask, grad_sinks]


class _Tile(NamedTuple):
    sequences: slice
    matrices: slice  # Of its sequences' key heads. A tile of several sequences has them all.
    heads: slice
    band: Band
    logits: Logits

    def add_to_keys(self, sums: Tensor, part: Tensor) -> None:
        spans, start = self.band.spans, 0
        for span in spans:
            piece = part if len(spans) == 1 else part.narrow(1, start, span.stop - span.start)
            sums[self.matrices, span].add_(piece)
            start += span.stop - span.start

    def add_to_mask(self, sums: Tensor, grad: Tensor) -> None:
        """A learned mask is never outlined, so the tile has every key."""
        target = masks.part_of(masks.in_four_dimensions(sums), self.sequences, self.heads, self.band.rows)
        target.add_(self._unstacked(grad).float().sum_to_size(target.shape))

    def write(self, to: Tensor, rows: Tensor) -> None:
        to[self.sequences, self.heads, self.band.rows].copy_(self._unstacked(rows))

    def softmax(self, scores: Tensor, grads: Tensor | None = None, grad_scale: float = 1.0) -> Softmax:
        """It may overwrite its arguments."""
        is_plain = masks.has_values(scores) and not torch.is_grad_enabled()  # as in a second derivative
        grads = None if grads is None else self._unstacked(grads)
        function = tile_softmax if is_plain else differentiable
        return function(self._unstacked(scores), self.logits, grads, grad_scale)

    def _unstacked(self, matrices: Tensor) -> Tensor:
        heads, rows = (part.stop - part.start for part in (self.heads, self.band.rows))
        return matrices.view(-1, heads, rows, matrices.shape[-1])


class _Tiling:
    def __init__(self, inputs: Inputs, options: Options) -> None:
        query, key, _, mask, sinks = inputs
        self._options, self._key_heads, self._group = options, key.shape[1], query.shape[1] // key.shape[1]
        self._mask = None if mask is None else masks.compact(mask)
        self._sinks = None if sinks is None else sinks.float().contiguous()
        # Scores can overflow fp16, and an fp32 mask would be rounded in 16 bits.
        needs_fp32 = query.dtype == torch.float16 or (mask is not None and mask.dtype == torch.float32)
        self._dtype = torch.float32 if needs_fp32 else dtype_for_tiles(query)

    def tiles(
        self,
        sequences: slice,
        bands: tuple[Band, ...],
        by_row: list[Tensor],
        by_key: list[Tensor],
        result: Tensor,
    ) -> Iterator[tuple[Any, ...]]:
        """Each tile, then its part of each tensor. Those `by_key` come from `matrices_of`.

        Rows that see no key get no tile, and zeros in `result`.
        """
        for band in bands:
            if not band.spans:
                result[sequences, :, band.rows].zero_()
                continue
            # Cut for the whole band at once, since each operator costs the host as much as a large one.
            parts = [self._stacked_rows(x[sequences, :, band.rows]) for x in by_row]
            parts += [masks.joined(x, band.spans, 1) for x in by_key]
            is_one_tile = band.key_heads == self._key_heads
            pieces = ([x] if is_one_tile else x.split(band.key_heads) for x in parts)
            yield from zip(self._tiles_of(sequences, band), *pieces, strict=True)

    def matrices_of(self, tensor: Tensor, sequences: slice) -> Tensor:
        return self._converted(tensor[sequences]).flatten(0, 1)

    def _tiles_of(self, sequences: slice, band: Band) -> Iterator[_Tile]:
        options, mask = self._options, self._mask
        bias, diagonal = None, band.rows.start if options.is_causal else None
        for key_heads in layouts.slices(self._key_heads, band.key_heads):
            heads = slice(key_heads.start * self._group, key_heads.stop * self._group)
            if mask is not None and (bias is None or mask.shape[1] > 1):
                bias = masks.bias_of(mask, sequences, heads, band, self._dtype)
            sinks = None if self._sinks is None else self._sinks[heads]
            logits = Logits(options.scale, options.softcap, bias, diagonal, sinks)
            matrices = slice(key_heads.start, key_heads.stop * (sequences.stop - sequences.start))
            yield _Tile(sequences, matrices, heads, band, logits)

    def _stacked_rows(self, rows: Tensor) -> Tensor:
        return self._converted(rows).view(-1, self._group * rows.shape[2], rows.shape[3])

    def _converted(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype, memory_format=torch.contiguous_format).contiguous()


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.shape[-1] <= _MOST_TERMS:
        return torch.bmm(left, right)
    pairs = zip(left.split(_MOST_TERMS, -1), right.split(_MOST_TERMS, -2), strict=True)
    return torch.stack([torch.bmm(*pair) for pair in pairs]).sum(0)


def _zero_sums(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.float32)


def _dropout_factors(weights: Tensor, probability: float) -> Tensor:
    factors = weights.new_empty(weights.shape, dtype=torch.float32)
    return factors.bernoulli_(1 - probability).div_(1 - probability)
