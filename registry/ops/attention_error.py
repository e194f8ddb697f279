"""Error analysis of softmax(q @ k) @ v, whole, in tiles or split over the KV cache."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from numerics import Approximation, Array, AttentionNumerics, Rounding
from numerics.bounds import Ball, growth, largest_code, weight_error
from numerics.summation import MOST_TERMS, matmul_error, rises, sum_error
from registry.ops.activations import softmax
from registry.ops.attention_adder import AdderErrors

RESCALINGS = 32
"""Scores in random order set about ln(n) new maxima. More than this many follow a pattern, and so may their errors."""


class Scores(NamedTuple):
    exact: Array
    slip: Array
    """How far the chip's may lie from them."""
    noise: Array
    """The part of that which comes from rounding their own sums."""


def soft_capped(x: Array, cap: float | None) -> Array:
    return x if cap is None else np.asarray(np.tanh(x / cap) * cap)


def capped_error(scores: Scores, cap: float, to: Rounding, tanh: Approximation) -> Scores:
    """tanh magnifies neither the absolute nor the relative error of its argument."""
    capped, slip = soft_capped(scores.exact, cap), scores.slip
    # Six roundings: the cap, its inverse and the product with it; then tanh, the cap and the product with that.
    relative = (1 + tanh.relative) * (1 + growth(to, 6)) - 1
    slip = slip + relative * (np.abs(capped) + slip) + (1 + relative) * (cap * (tanh.absolute + 2 * to.tiny) + to.tiny)
    return Scores(capped, np.where(cap * to.tiny < to.unit and cap <= to.dtype.largest, slip, np.inf), scores.noise)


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
    most_terms: int = MOST_TERMS
    adder: AdderErrors | None = None

    def scores(self, queries: Array, keys: Array) -> Scores:
        (q, q_radius, q_size), (k, k_radius, k_size) = queries, keys
        to, width, scale = self.accumulator, q.shape[-1], abs(self.scale)
        magnitude = q_size @ k_size
        codes = largest_code(self.tiles.queries) * largest_code(self.tiles.keys_values) if self.tiles else 1
        underflow = to.tiny * (2 * (width + 1) * codes * max(scale, 1) + k_size.sum(-2, keepdims=True))
        # Six roundings: the product, two scales, the op's own scale and its rounding, and a change of base.
        noise = growth(to, 6, width) * magnitude
        slip = scale * (q_radius @ k_size + q_size @ k_radius + noise) + underflow
        if self.adder:
            slip = slip + scale * (1 + growth(to, 6)) * self.adder.of_scores(q_size, k_size)
        peak = magnitude * max(scale, 1) + slip
        return Scores(q @ k * self.scale, np.where(2 * peak <= to.dtype.largest, slip, np.inf), scale * noise)

    def mixed(self, scores: Scores, values: Array, value_scales: Array, seen: slice, out: Array) -> Array:
        """The radius of the weighted mean of the values, `out`; and the two parts of its likely error, stacked.

        An online softmax multiplies a weight by one more exponential for each later tile, or key if there are no tiles.
        In practice it does so only when the largest score grows, since exp(0) is 1.
        """
        to, count, size = self.accumulator, seen.stop - seen.start, np.abs(out)
        passes = 1 + (count if self.tiles is None else min(count, count // self.tiles.key_tile + 2))
        radius = partial(self._radius, scores.exact, values=values, value_scales=value_scales, seen=seen, out=size)
        worst = radius(scores.slip, passes=passes, terms=count + passes)
        adding_up = scores.noise + passes * self.exp.relative + growth(to, 2 * passes, count)
        adding_up = adding_up + (self.adder.scattered_unit if self.adder else 0)
        if (adding_up < scores.slip / 2).mean() > 0.9:  # the rounding of operands outweighs all that could be saved
            return np.stack([worst, *np.zeros((2, *worst.shape))])

        # The two sums: of the weighted values, and of the weights by which that is divided.
        weights, (exact_values, _, value_sizes) = softmax(scores.exact, -1), values
        magnitude, total = weights @ value_sizes, sum_error(weights, np.ones(()), to)
        bias, by_sums = matmul_error(weights, exact_values.swapaxes(-1, -2), magnitude, to, self.most_terms)
        bias, by_sums = bias + size * total.bias, by_sums + size * total.deviation

        # Equal keys have equal errors in their scores. Other keys' errors are independent, as are a few rescalings.
        steady_slip = np.maximum(scores.slip - scores.noise * np.maximum(1 - total.alike / count, 0), 0)
        steady_passes = min(passes, 2 + max(0, rises(scores.exact) - RESCALINGS))
        bias += radius(steady_slip, passes=steady_passes, terms=0, likely=True)
        if self.adder:
            steady, by_weights = self.adder.of_rounded_weights(scores.exact, exact_values, size)
            bias, by_sums = bias + steady, np.hypot(by_sums, by_weights)
        by_scores = _scattered(weights * scores.noise, exact_values, out)
        by_rescaling = math.sqrt(min(passes, RESCALINGS) / 3) * (self.exp.relative + growth(to, 2)) * (magnitude + size)
        return np.stack([worst, worst - bias, np.hypot(np.hypot(by_sums, by_scores), by_rescaling)])

    def _radius(
        self,
        scores: Array,
        slip: Array,
        values: Array,
        value_scales: Array,
        seen: slice,
        out: Array,
        passes: int,
        terms: int,
        likely: bool = False,
    ) -> Array:
        """With so many exponentials in each weight, and so many additions.

        Weights are measured against the exact largest score: the chip's own choice of it cancels.
        """
        _, v_radius, v_size = values
        to, count = self.accumulator, seen.stop - seen.start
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
        summing = growth(to, 4, terms)
        storing = self._storing(most, one, value_scales, seen)
        adding, of_total = np.zeros(()), 0.0
        if self.adder:
            storing = storing + self.adder.of_weights(most, one, likely)
            adding, of_total = self.adder.of_mixing(most + storing, one, v_size, value_scales)
        error = (change + storing + summing * (most + storing)) @ v_size + most @ v_radius + adding
        error += out * change.sum(-1, keepdims=True) + 2 * (count + passes) * to.tiny * one
        radius = error / total
        summing += of_total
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
            error = weight_error(scaled, largest, format, to) + largest_code(format) * to.tiny * one
        return np.where(value_scales > 0, error / value_scales, weights)


def _scattered(changes: Array, values: Array, mean: Array) -> Array:
    """How far independent changes in the weights move the mean: the 2-norm of change * (value - mean)."""
    squares = np.square(changes)
    variance = squares @ np.square(values) - mean * (2 * (squares @ values) - mean * squares.sum(-1, keepdims=True))
    return np.asarray(np.sqrt(np.maximum(variance, 0)))
