"""From logits to the next token."""

import math
from collections.abc import Collection
from typing import TypedDict

import numpy as np

from numerics import Array, ShimsError, whole
from registry.ir import RunError
from shims.models.arguments import real

BLOCK = 256


class Sampling(TypedDict, total=False):
    """The arguments of a `Sampler`."""

    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None


class Sampler:
    """Greedy at temperature 0. Otherwise: the `top_k` likeliest tokens, then the fewest of them that hold `top_p`.

    A `top_k` of `None` or 0 keeps every token. Of tokens that tie at a cut, the lower ids stay. A `suppressed` token
    is never drawn.
    """

    def __init__(
        self,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
        *,
        suppressed: Collection[int] = (),
    ) -> None:
        self._suppressed = np.fromiter(suppressed, np.intp)
        if real("temperature", temperature) < 0:
            raise ShimsError(f"temperature must be at least 0, not {temperature!r}")
        if not 0 < real("top_p", top_p) <= 1:
            raise ShimsError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        self._temperature = temperature and min(max(float(temperature), 1e-30), 1e30)  # within f32's range
        self._top_k = 0 if top_k is None else whole("top_k", top_k, least=0)
        self._top_p = float(top_p)
        self._random = np.random.default_rng(None if seed is None else whole("seed", seed, least=0))

    def __call__(self, logits: Array) -> int:
        if self._suppressed.size:
            logits = logits.copy()
            logits[self._suppressed] = -np.inf
        best = int(logits.argmax())  # a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise RunError(f"the logit of token {best} is {logits[best]}: a weight is damaged, or a value overflowed")
        if not self._temperature:
            return best
        ids = _largest(logits, self._top_k) if 0 < self._top_k < logits.size else None
        with np.errstate(over="ignore", under="ignore"):
            odds = np.exp(((logits if ids is None else logits[ids]) - logits[best]) / self._temperature)
        chosen = self._draw(odds) if self._top_p == 1 else self._draw_from_nucleus(odds)
        return chosen if ids is None else int(ids[chosen])

    def _draw_from_nucleus(self, odds: Array) -> int:
        total = float(odds.sum(dtype=np.float64))
        # Tokens below this bar hold less than 1 - top_p between them, so they need not be sorted.
        likely = np.flatnonzero(odds >= (1 - self._top_p) * total / odds.size * 0.99)
        odds = odds[likely]
        held = np.sort(odds)[::-1].cumsum(dtype=np.float64)
        nucleus = _largest(odds, min(int(held.searchsorted(self._top_p * total)) + 1, odds.size))
        return int(likely[nucleus[self._draw(odds[nucleus])]])

    def _draw(self, odds: Array) -> int:
        """A long list is drawn from in two steps, a block and then a token in it: running sums are slow."""
        if odds.size > BLOCK:
            start = BLOCK * self._draw(np.add.reduceat(odds, np.arange(0, odds.size, BLOCK)))
            return start + self._draw(odds[start : start + BLOCK])
        edges = odds.cumsum(dtype=np.float64)
        return int(edges.searchsorted((1 - self._random.random()) * edges[-1]))


def _largest(values: Array, count: int) -> Array:
    """The indices of the `count` largest values."""
    least = np.partition(values, -count)[-count]
    return np.concatenate([np.flatnonzero(values > least), np.flatnonzero(values == least)])[:count]
