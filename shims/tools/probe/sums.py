"""Dot products that a target has computed, and random ones to give it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from numerics import Arithmetic, Array

ROWS, COLUMNS = 64, 16
SHORT, MEDIUM, LONG = LENGTHS = 64, 512, 2048
"""Calls differ only in their length, since a chip compiles a plan for each shape."""


@dataclass(frozen=True)
class Sums:
    """`got` is the target's sum of a * b along the last axis. The other axes broadcast."""

    label: str
    a: Array
    b: Array
    got: Array

    @property
    def length(self) -> int:
        return int(self.a.shape[-1])

    def predicted_by(self, arithmetic: Arithmetic) -> Array:
        """Which of them it gives exactly."""
        return same(arithmetic.dot(self.a, self.b), self.got)

    def chosen(self, numbers: Array) -> "Sums":
        """Some of a batch of pairs."""
        return Sums(self.label, self.a[numbers], self.b[numbers], self.got[numbers])

    def cells(self, first: int, count: int) -> "Sums":
        """Some sums of a table, as plain pairs of rows. They are numbered along its diagonals."""
        numbers = np.arange(first, first + count)
        rows, columns = numbers % ROWS, (numbers + numbers // ROWS) % COLUMNS
        return Sums(self.label, self.a[rows, 0], self.b[0, columns], self.got[rows, columns])


def same(x: Array, y: Array) -> Array:
    """The sign of a zero and the payload of a NaN do not count."""
    return np.asarray((x == y) | (np.isnan(x) & np.isnan(y)))


def batched(evidence: Iterable[Sums]) -> list[Sums]:
    """Pairs of rows, joined by length. A sample of the shortest comes first, which refutes most wrong guesses."""
    alike: dict[int, list[Sums]] = {}
    for each in sorted(evidence, key=lambda each: each.length):
        alike.setdefault(each.length, []).append(each)
    first, *rest = (
        Sums(
            f"{length} terms",
            np.concatenate([each.a for each in group]),
            np.concatenate([each.b for each in group]),
            np.concatenate([each.got for each in group]),
        )
        for length, group in alike.items()
    )
    sample = np.arange(len(first.got)) % 8 == 0
    return [first.chosen(sample), first.chosen(~sample), *rest]


Distribution: TypeAlias = Callable[[np.random.Generator, int], tuple[Array, Array]]
"""a[ROWS, length] and b[COLUMNS, length]"""


def normal(rng: np.random.Generator, length: int) -> tuple[Array, Array]:
    return rng.standard_normal((ROWS, length)), rng.standard_normal((COLUMNS, length))


def positive(rng: np.random.Generator, length: int) -> tuple[Array, Array]:
    """The running sum outgrows the terms, and truncation adds up."""
    return rng.random((ROWS, length)), rng.random((COLUMNS, length))


def wide(rng: np.random.Generator, length: int) -> tuple[Array, Array]:
    """The terms span 32 powers of two, so that alignment cuts most of them."""
    a, b = normal(rng, length)
    return a * 2.0 ** rng.integers(-13, 4, a.shape), b * 2.0 ** rng.integers(-13, 4, b.shape)


def cancelling(rng: np.random.Generator, length: int) -> tuple[Array, Array]:
    """Every term comes again with the other sign, so that the result is nothing but rounding error."""
    (a, b), order = wide(rng, length // 2), rng.permutation(length)
    return np.hstack([a, -a])[:, order], np.hstack([b, b])[:, order]


DISTRIBUTIONS: tuple[Distribution, ...] = normal, positive, wide, cancelling
