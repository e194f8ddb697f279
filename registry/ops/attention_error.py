"""Error analysis of softmax(q @ k) @ v, whole, in tiles or split over the KV cache."""

import math
from dataclasses import dataclass, replace

import numpy as np

from numerics import Approximation, Array, AttentionNumerics, Rounding
from numerics.bounds import Ball, growth, half_step, largest_code


def soft_capped(x: Array, cap: float | None) -> Array:
    return x if cap is None else np.asarray(np.tanh(x / cap) * cap)


def capped_error(scores: Array, slip: Array, cap: float, to: Rounding, tanh: Approximation) -> tuple[Array, Array]:
    """tanh magnifies neither the absolute nor the relative error of its argument."""
    capped = soft_capped(scores, cap)
    # Six roundings: the cap, its inverse and the product with it; then tanh, the cap and the product with that.
    relative = (1 + tanh.relative) * (1 + growth(to, 6)) - 1
    slip = slip + relative * (np.abs(capped) + slip) + (1 + relative) * (cap * (tanh.absolute + 2 * to.tiny) + to.tiny)
    return capped, np.where(cap * to.tiny < to.unit and cap <= to.dtype.largest, slip, np.inf)


def spread(x: Ball) -> Array:
    """Values, radii and largest magnitudes, stacked."""
    return np.stack(np.broadcast_arrays(x.value, x.reach, x.size))


@dataclass(frozen=True)
class RowError:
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
        """The error in each weight from putting it in the format that the contract names."""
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
