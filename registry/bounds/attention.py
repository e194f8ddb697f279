"""Errors carried through attention, whole, in tiles or split over the cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from numerics.bounds import Ball, coded, growth, half_step, largest_code
from numerics.contract import Approximation, Arithmetic, AttentionNumerics
from numerics.dtypes import Array
from numerics.rounding import Rounding
from registry import ops
from registry.analysis.reference import soft_capped

FAR = 1000
"""A score this far below the largest has no weight in any float type, however it is rounded."""


def attention(
    op: ops.Attention, value: Array, operands: Sequence[Ball], arithmetic: Arithmetic, tiles: AttentionNumerics | None
) -> Ball:
    """`value` is the op's meaning. Each row is bounded from the slots that it sees, and from no others."""
    queries, keys, values, start, stop = operands
    accumulator = Rounding.of(arithmetic, arithmetic.accumulator)
    rows, heads, width = queries.value.shape
    slots, groups, out_width = values.value.shape
    first, last = np.maximum(start.value, 0), np.minimum(stop.value, slots)
    keys, values = (_leading(x, max(int(last.max(initial=0)), 0)) for x in (keys, values))
    value_scales = np.ones((groups, 1, len(values.value)))
    if tiles is not None:
        if tiles.keys_values.scale_by == "row" and values.value.size:
            value_scales = tiles.keys_values.scales(values.value).transpose(1, 2, 0)
        queries = coded(queries, tiles.queries, accumulator)
        keys, values = (coded(x, tiles.keys_values, accumulator) for x in (keys, values))

    q = _spread(queries).reshape(3, rows, groups, heads // groups, width)
    k, v = _spread(keys).transpose(0, 2, 3, 1), _spread(values).transpose(0, 2, 1, 3)
    out = np.abs(value).reshape(rows, groups, heads // groups, out_width)
    row = _Row(op.scale, accumulator, arithmetic.functions.get("exp", Approximation()), tiles)
    radius = np.zeros(out.shape)
    for r in np.flatnonzero(first < last):
        seen = slice(int(first[r]), int(last[r]))
        scores, slip = row.scores(q[:, r], k[..., seen])
        if op.cap is not None:
            scores, slip = _capped(scores, slip, op.cap, accumulator, arithmetic.functions.get("tanh", Approximation()))
        radius[r] = row.mixed(scores, slip, v[:, :, seen], value_scales[..., seen], seen, out[r])
    return replace(Ball.around(value, radius.reshape(value.shape)), held=accumulator.dtype)


def masked_attention(op: ops.MaskedAttention, value: Array, operands: Sequence[Ball], arithmetic: Arithmetic) -> Ball:
    """`value` is the op's meaning. The rows of all heads that share their keys are bounded together."""
    (batch, rows, heads, width), (_, slots, groups, out_width) = operands[0].value.shape, operands[2].value.shape
    if not (slots and value.size):
        return Ball(value)
    to, shape = Rounding.of(arithmetic, arithmetic.accumulator), (batch, groups, heads // groups * rows)
    row = _Row(op.scale, to, arithmetic.functions.get("exp", Approximation()), None)

    def by_group(x: Array) -> Array:
        return np.broadcast_to(x, (batch, heads, rows, slots)).reshape(*shape, slots)

    q, k, v = (_spread(x).transpose(0, 1, 3, 2, 4) for x in operands[:3])
    scores, slip = row.scores(q.reshape(3, *shape, width), k.swapaxes(3, 4))
    mask = Ball(np.zeros(())) if op.mask is None else operands[3]
    added = by_group(np.where(op.causal & ~np.tri(rows, slots, dtype=bool), -np.inf, mask.value))
    hidden, wild = added == -np.inf, ~np.isfinite(scores) | ~np.isfinite(v[0]).all(-1)[:, :, None]
    slip = slip + by_group(mask.reach)
    shut = hidden.all(-1, keepdims=True) & np.isfinite(slip).all(-1, keepdims=True)
    slip = np.where(hidden & np.isfinite(slip), 0, slip + growth(to, 3) * np.abs(added))
    scores = scores + added
    far = (scores - slip).max(-1, keepdims=True) - FAR
    scores, slip = np.where(scores + slip < far, far, scores), np.where(scores + slip < far, 0, slip)
    out = np.abs(value).transpose(0, 2, 1, 3).reshape(*shape, out_width)
    radius = np.where(shut, 0, row.mixed(scores, slip, v, np.ones(()), slice(0, slots), out))
    open_ended = (hidden & wild).any(-1, keepdims=True) | (
        ~np.isfinite(far) & ~shut & ~np.isnan(scores).any(-1, keepdims=True)
    )

    def by_row(x: Array) -> Array:
        return np.broadcast_to(x, out.shape).reshape(batch, heads, rows, out_width).transpose(0, 2, 1, 3)

    return replace(Ball.around(value, by_row(radius)).freed(by_row(open_ended)), held=to.dtype)


def _capped(scores: Array, slip: Array, cap: float, to: Rounding, tanh: Approximation) -> tuple[Array, Array]:
    """tanh magnifies neither the absolute nor the relative error of its argument."""
    capped = soft_capped(scores, cap)
    # Six roundings: the cap, its inverse and the product with it; then tanh, the cap and the product with that.
    relative = (1 + tanh.relative) * (1 + growth(to, 6)) - 1
    slip = slip + relative * (np.abs(capped) + slip) + (1 + relative) * (cap * (tanh.absolute + 2 * to.tiny) + to.tiny)
    return capped, np.where(cap * to.tiny < to.unit and cap <= to.dtype.largest, slip, np.inf)


def _leading(x: Ball, count: int) -> Ball:
    return Ball(x.value[:count], np.broadcast_to(x.reach, x.value.shape)[:count], held=x.held)


def _spread(x: Ball) -> Array:
    """Values, radii and largest magnitudes, stacked."""
    return np.stack(np.broadcast_arrays(x.value, x.reach, x.size))


@dataclass(frozen=True)
class _Row:
    """One row of queries, as [groups, heads in a group, ...], against the slots that it sees."""

    scale: float
    accumulator: Rounding
    exp: Approximation
    tiles: AttentionNumerics | None

    def scores(self, queries: Array, keys: Array) -> tuple[Array, Array]:
        """The exact scores, and how far the chip's may lie from them."""
        (q, q_radius, q_size), (k, k_radius, k_size) = queries, keys
        to, width, scale = self.accumulator, q.shape[-1], abs(self.scale)
        magnitude = q_size @ k_size
        codes = largest_code(self.tiles.queries) * largest_code(self.tiles.keys_values) if self.tiles else 1
        underflow = to.tiny * (2 * (width + 1) * codes * max(scale, 1) + k_size.sum(-2, keepdims=True))
        # Six roundings: the product, two scales, the op's own scale and its rounding, and a change of base.
        slip = scale * (q_radius @ k_size + q_size @ k_radius + growth(to, 6, width) * magnitude) + underflow
        peak = magnitude * max(scale, 1) + slip
        return q @ k * self.scale, np.where(2 * peak <= to.dtype.largest, slip, np.inf)

    def mixed(self, scores: Array, slip: Array, values: Array, value_scales: Array, seen: slice, out: Array) -> Array:
        """The radius of the weighted mean of the values, whose exact magnitude is `out`.

        Weights are measured against the exact largest score: the chip's own choice of it cancels. An online
        softmax multiplies a weight by one more exponential for each later tile, or key if there are no tiles.
        """
        _, v_radius, v_size = values
        to, count = self.accumulator, seen.stop - seen.start
        passes = 1 + (count if self.tiles is None else min(count, count // self.tiles.key_tile + 2))
        top = scores.max(-1, keepdims=True)
        per_pass = -math.log1p(-self.exp.relative) if self.exp.relative < 1 else math.inf
        slip = slip + growth(to, 4) * (np.abs(scores) + np.abs(top) + 2 * slip.max(-1, keepdims=True))
        slip = slip + passes * (per_pass + growth(to, 2))
        weights, most, least = (np.exp(scores - top + way * slip) for way in (0, 1, -1))
        one = most.max(-1, keepdims=True) * np.exp(passes * (per_pass + self.exp.absolute))  # the chip's exp(0)
        floor = passes * (self.exp.absolute + to.tiny) * one
        most = most + floor
        total = np.maximum(least - floor, 0).sum(-1, keepdims=True)

        # Moving the weights moves the mean by the sum of (change in weight) * (value - mean), over the new total.
        change = most - weights
        summing = growth(to, 4, count + passes)
        storing = self._storing(most, one, value_scales, seen)
        error = (change + storing + summing * (most + storing)) @ v_size + most @ v_radius
        error += out * change.sum(-1, keepdims=True) + 2 * (count + passes) * to.tiny * one
        radius = error / total
        radius += (out + radius) * (summing / (1 - summing) if summing < 1 else math.inf) + to.tiny
        peak = 2 * count * np.maximum(v_size.max(-2, keepdims=True), 1)
        return np.where(peak <= to.dtype.largest, radius, np.inf)

    def _storing(self, weights: Array, one: Array, value_scales: Array, seen: slice) -> Array:
        """The error in each weight from putting it in the form that the contract names."""
        if self.tiles is None:
            return np.zeros(())
        format, to, tile = self.tiles.weights, self.accumulator, self.tiles.key_tile
        scaled = weights * value_scales
        if format.cast is not None:
            cast = replace(to, dtype=format.cast)
            error = np.where(scaled <= cast.dtype.largest * one / 2, cast.unit * scaled + cast.tiny * one, np.inf)
        else:
            tiles = np.arange(seen.start, seen.stop) // tile - seen.start // tile
            largest = np.maximum.reduceat(scaled, np.flatnonzero(np.diff(tiles, prepend=-1)), axis=-1)[..., tiles]
            error = largest * (half_step(format) / format.top + growth(to, 6)) + largest_code(format) * to.tiny * one
        return np.where(value_scales > 0, error / value_scales, weights)
