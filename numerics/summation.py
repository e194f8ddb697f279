"""How the rounding errors of a long sum really add up, in whatever order its terms are taken.

Each addition errs by at most half the spacing of its partial sum, and no partial sum is larger than the positive terms
together, or the negative ones. Where the terms are scattered, those errors are as good as independent, and grow with
the square root of their number. They add up in one direction instead in three cases, each of which is allowed for:
the accumulator truncates; many terms are so nearly equal that they round alike; or terms are too small to count.

Call these under `np.errstate(all="ignore")`.
"""

import math
from typing import NamedTuple

import numpy as np

from numerics.bounds import OWN, Ball, growth
from numerics.dtypes import Array
from numerics.rounding import Rounding

FEW = 16
"""The errors of so few terms may well add up in the worst way."""
MOST_TERMS, FEWEST_SUMS = 1 << 18, 64
"""Of a matmul with more terms than this in all, only a sample of the sums is examined, but one at least in each row."""
STRETCH = 64
"""So many scores in random order set about 5 new maxima, and all but never a quarter of their number."""


class SumError(NamedTuple):
    bias: Array
    """The most that the errors may add up to in one direction."""
    deviation: Array
    """Of the rest, at most."""
    alike: Array
    """How many of the terms may round alike."""


def sum_error(terms: Array, magnitude: Array, to: Rounding) -> SumError:
    """Of the additions along the last axis, which is kept. The chip's terms have sizes that add up to `magnitude`."""
    count, sizes = terms.shape[-1], np.abs(terms)
    peak = (magnitude + np.abs(terms.sum(-1, keepdims=True))) * ((1 + growth(to, 4, count)) / 2)
    binade = np.exp2(np.floor(np.log2(peak)))
    step = (to.unit + OWN) * binade
    climbing = np.fmin(count, peak / sizes.max(-1, keepdims=True))  # so many additions cannot yet be at the peak
    worst = step * (count - climbing * np.fmin(1, 2 / 3 * binade / peak))
    if to.toward_zero:
        return SumError(worst, np.zeros(worst.shape), np.full(worst.shape, count))
    too_small = np.cumsum(terms * (sizes < step), -1)
    lost = too_small.max(-1, keepdims=True, initial=0) - too_small.min(-1, keepdims=True, initial=0)
    alike = _alike(sizes / step)
    return SumError(np.minimum(worst, lost + alike * step), step * math.sqrt(count / 3), alike)


def sampled(shape: tuple[int, ...], terms: int, most: int = MOST_TERMS) -> tuple[Array, ...]:
    """The indices of the sums that are examined, in a matmul's result."""
    size = math.prod(shape)
    rows = size // shape[-1]
    count = rows * min(shape[-1], max(math.ceil(FEWEST_SUMS / rows), most // terms // rows))
    edges = np.arange(count + 1) * size // count
    chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    chosen[-1] = size - 1  # where a kernel's last, partial tile is
    return np.unravel_index(chosen, shape)


def matmul_error(a: Array, b: Array, magnitude: Array, to: Rounding, most: int = MOST_TERMS) -> tuple[Array, Array]:
    """The bias and deviation of each sum in a[..., m, k] @ b[..., n, k].T. Both are NaN where it was not examined."""
    shape, terms = magnitude.shape, a.shape[-1]
    *batch, row, column = at = sampled(shape, terms, most)
    left, right = (np.broadcast_to(x, shape[:-2] + x.shape[-2:]) for x in (a, b))
    error = sum_error(left[*batch, row] * right[*batch, column], magnitude[at][:, None], to)
    bias, deviation = np.full((2, *shape), np.nan)
    bias[at], deviation[at] = error.bias[:, 0], error.deviation[:, 0]
    return bias, deviation


def tightened(sums: Ball, bias: Array, deviation: Array, magnitude: Array, to: Rounding, terms: int) -> Ball:
    """What `summed` gave, with the likely error of its additions."""
    return sums.tightened(growth(to, 0, terms) * magnitude - bias, deviation)


def rises(scores: Array) -> int:
    """How often an online softmax may rescale its sums, in the row and the direction in which it does so most.

    It does so where the largest score so far grows. A kernel may split a row and start anew in each part, so a stretch
    that climbs steadily counts even if a larger score came before it.
    """
    both_ways = np.stack([scores, scores[..., ::-1]])
    whole = _new_maxima(both_ways).max(initial=0)
    if not (stretches := scores.shape[-1] // STRETCH):
        return int(whole)
    each = _new_maxima(both_ways[..., : stretches * STRETCH].reshape(*both_ways.shape[:-1], stretches, STRETCH))
    return int(max(whole, each.sum(-1, where=each > STRETCH // 4).max(initial=0)))


def _new_maxima(scores: Array) -> Array:
    running = np.maximum.accumulate(scores, -1)
    return np.asarray((running[..., 1:] > running[..., :-1]).sum(-1))


def _alike(sizes: Array) -> Array:
    """How many terms may err in one direction because they are nearly equal. `sizes` are in units of that error.

    Groups of equal terms make a histogram rough: half the sum of its squared differences is the sum of the squares of
    their sizes. Scattered terms give only their number. Four deviations of the groups' errors come to twice its root.
    """
    count = sizes.shape[-1]
    rows = np.arange(sizes.size // count).reshape(*sizes.shape[:-1], 1)
    places = (sizes.astype(np.int64) - 1) % count + rows * count  # folded, which adds no roughness
    histogram = np.bincount(places[sizes >= 1], minlength=sizes.size).reshape(sizes.shape)
    roughness = np.square(np.diff(histogram)).sum(-1, keepdims=True) / 2
    return np.asarray(2 * np.sqrt(np.maximum(roughness - 2 * count, 0)))
