"""Designed sums, and what can be read from them.

Nearly all have three terms among zeros: a large power of two X, its negative, and a small one t that lies some `gap`
of bits below. Exact arithmetic gives t. An adder gives t or nothing, by the gap and by where the terms stand.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, TypeAlias

import numpy as np

from numerics import Array, DType
from shims.tools.probe.operands import Operands, least_step, near
from shims.tools.probe.sums import LENGTHS, LONG, MEDIUM, ROWS, SHORT, Sums
from shims.tools.probe.targets import Target

WIDEST_GAP = 60
"""Beyond even f64's fraction."""
NEAR_AN_END = 3
"""Of the single powers of two, so many are evidence on each side of an end of the range."""
MOST_TERMS, MOST_ALIGNED = 1024, 40
"""The most `terms` and `fraction_bits` that an `Adder` takes."""

Factors: TypeAlias = tuple[float, float]
Terms: TypeAlias = Mapping[int, Factors]
"""The terms of a sum that are not zero, by position."""


class Triple(NamedTuple):
    """The positions of t, X and -X."""

    small: int
    large: int
    opposite: int
    gap: int


@dataclass(frozen=True)
class Readings:
    """What the designed sums show directly. A count of bits that equals `span` is only a lower limit."""

    span: int
    """The widest gap that the operands and the sums can hold."""
    kept: int
    """The bits of fraction that a running sum keeps from one group to the next."""
    terms: int
    """In a group. Early moves to f32 can make one look like two, and two like one."""
    aligned: int | None
    """The bits that survive alignment, where a group is large enough to show it."""
    promotion: int | None


class Experiments:
    """Runs designed sums on a target, and keeps them as evidence: `designed` in range, and `edges` at its ends."""

    def __init__(self, target: Target, operands: Operands, rng: np.random.Generator) -> None:
        self._target, self._operands, self._rng = target, operands, rng
        self.designed: list[Sums] = []
        self.edges: list[Sums] = []
        self._top, self._span = self._range()

    def read(self) -> Readings:
        kept = self._widest("bits kept", 1, 0, LONG - 1, LONG)
        terms = self._terms(kept)
        aligned = None if terms < 3 else self._widest("alignment", 0, 1, 2, SHORT)
        promotion = None if kept == self._span else self._promotion(terms)
        self._rounding(kept)
        if aligned in (None, kept):
            self._carries(max(terms, 2), kept)
        self._extremes()
        return Readings(self._span, kept, terms, aligned, promotion)

    def _range(self) -> tuple[int, int]:
        """The exponent of X, and the widest gap below it. A sum of one power of two must come back whole."""
        operands = self._operands
        exponents = range(max(2 * operands.bottom, -152), min(2 * operands.top, 130) + 1)
        sums = self._run("single terms", [{0: operands.factors(each)} for each in exponents], SHORT, self.edges)
        came = near(sums.got, 2.0 ** np.array(exponents))
        whole, turns = dict(zip(exponents, came, strict=True)), np.diff(came, prepend=False, append=False)
        self.edges[-1] = sums.chosen(np.convolve(turns, np.ones(2 * NEAR_AN_END))[NEAR_AN_END:-NEAR_AN_END] > 0)
        rising = map(operands.factors, takewhile(whole.get, range(WIDEST_GAP // 2 + 1)))
        sums = self._run("single terms", [{0: (1.5 * a, b)} for a, b in rising], SHORT, self.edges)
        top = max(int(near(sums.got, sums.a[:, 0] * sums.b[:, 0]).sum()) - 1, 0)  # or it saturated, and was rounded up
        return top, len(list(takewhile(whole.get, range(top - 1, top - WIDEST_GAP - 1, -1))))

    def _widest(self, label: str, small: int, large: int, opposite: int, length: int) -> int:
        """The widest gap at which t survives in these positions."""
        triples = [Triple(small, large, opposite, gap) for gap in range(1, self._span + 1)]
        return len(list(takewhile(bool, self._survives(label, triples, length))))

    def _terms(self, kept: int) -> int:
        """Where the second group begins.

        After X and -X, a tiny t is cut off in their group, and survives in a later one. If alignment cuts nothing,
        a t that is too small for the running sum survives only while -X is in its group.
        """
        if kept == self._span:
            return 1
        for cuts in True, False:
            for start, length in zip((2, SHORT, MEDIUM), LENGTHS, strict=True):
                places = range(start, min(length, MOST_TERMS + 1))
                triples = [Triple(at, 0, 1, self._span) if cuts else Triple(0, 1, at, kept + 1) for at in places]
                if (outside := np.flatnonzero(self._survives("groups", triples, length) == cuts)).size:
                    break
            if not outside.size:
                return MOST_TERMS
            if (second := places[int(outside[0])]) > 2:
                return second
        straddling, together = self._survives("groups", [Triple(3, 1, 2, self._span), Triple(0, 2, 3, kept + 1)], SHORT)
        return 2 if together or not straddling else 1

    def _promotion(self, terms: int) -> int | None:
        """A tiny t that comes first is lost to X in a later group, unless it has been moved to f32 by then."""

        def survivors(places: Sequence[int]) -> list[int]:
            triples = [Triple(0, at, at + max(terms, 2), self._span) for at in places]
            return [at for at, did in zip(places, self._survives("promotion", triples, LONG), strict=True) if did]

        places = range(terms, LONG - max(terms, 2), terms)
        if places and survivors(places[-4:]):
            for start in range(0, len(places), ROWS):
                if found := survivors(places[start : start + ROWS]):
                    return found[0]
        return None

    def _rounding(self, kept: int) -> None:
        """Sums that lie on a tie or a step of the running sum but for t, which decides them unless it was cut off."""
        top, bits = self._top, self._operands.bits
        large, opposite, sums = self._power(top), self._power(top, -1), []
        for gap in range(1, min(MOST_ALIGNED + 1, top - 2 * self._operands.bottom) + 1):
            for small in self._power(top - gap), self._power(top - gap, -1):
                sums += [{0: large, 1: small, SHORT - 1: opposite}]
                if kept < self._span:
                    half = self._power(top - kept - 1)
                    sums += [{0: half, 1: small, 2: large, SHORT - 1: opposite}]
                    sums += [{0: large, 2: half, 3: small, SHORT - 1: opposite}]
                if 0 < kept < 2 * bits:  # one product can be a tie
                    tie = large[0] * (1 + 2.0 ** -(kept // 2 + 1)), large[1] * (1 + 2.0 ** -((kept + 1) // 2))
                    sums += [{0: small, 1: tie, SHORT - 1: opposite}]
        self._run("rounding", sums, SHORT, self.designed)

    def _carries(self, terms: int, kept: int) -> None:
        """The last group grows as large as it can, so that its sum has more bits than alignment leaves to a term."""
        length = next((each for each in LENGTHS if each % terms == 0), 2 * terms)
        rng, exponent = self._rng, max(self._top - terms.bit_length() - 3, 0)
        (a, b), bits, sums = self._power(exponent), self._operands.bits, []
        largest = b * (2 - 2.0**-bits)
        for number in range(2 * ROWS):
            sign, count = rng.choice([-1, 1]), terms if number % 2 else rng.integers(1, terms + 1)
            steps = rng.integers(0, 1 + (1 << bits) // rng.choice([2, 16]), count)
            group = {length - 1 - at: (sign * a * (2 - (1 + step) / 2**bits), largest) for at, step in enumerate(steps)}
            gap = min(kept - int(rng.integers(2)), self._span - self._top + exponent)
            small, before = self._power(exponent - gap, sign), length - terms - 1
            if number % 4 < 2 or before < 1:
                sums.append(group | {length - 1: small})
            else:
                sums.append(group | {before: small, before - 1: (sign * 1.5 * a, b)})
        self._run("carries", sums, length, self.designed)

    def _extremes(self) -> None:
        operands = self._operands
        given, held, large = operands.given, operands.dtype, 2.0**operands.top
        subnormals = [2.0**exponent for exponent in range(operands.bottom, operands.normal)]
        sums = [{0: order} for x in subnormals for order in ((x, large), (large, x))]
        self._run("subnormal operands", sums, SHORT, self.edges)

        sums, product = [], operands.bottom + operands.top
        for small in range(product - 1, max(product - WIDEST_GAP, 2 * operands.bottom) - 1, -1):
            sums += [{0: self._power(small), 1: (2.0**operands.bottom, large), 2: (-(2.0**operands.bottom), large)}]
        self._run("alignment to a subnormal", sums, SHORT, self.edges)

        sums = []
        for dtype in DType.F32, DType.F16:
            step = least_step(dtype)
            for small in range(step - 2, max(step - 30, 2 * operands.bottom) - 1, -1):
                sums += [{0: self._power(step), 1: self._power(small, -1)}]
                sums += [{0: self._power(step - 1), 1: self._power(small)}]
        self._run("sums that underflow", sums, SHORT, self.edges)

        sums = [
            dict.fromkeys(range(count), self._power(top, sign))
            for top in {min(self._top, 8), self._top, min(2 * operands.top, 127)}
            for count in (2, SHORT)
            for sign in (1, -1)
        ]
        self._run("sums that overflow", sums, SHORT, self.edges)

        def as_given(label: str, values: Array, by: float) -> None:
            a, b = np.zeros((2, len(values), SHORT))
            a[:, 0], b[:, 0] = given.round(values), by
            self.edges.append(self._target.pairs(label, a, b))

        if held.floats.greatest_exponent < given.floats.greatest_exponent:
            as_given("operands that overflow", np.array([2.0, -2.0]) * large, 2.0**operands.normal)
        if operands.bits < given.floats.fraction_bits:
            as_given("operands on a tie", 1 + np.array([1.0, 3.0]) * held.unit_roundoff, 1)

    def _power(self, exponent: int, sign: int = 1) -> Factors:
        a, b = self._operands.factors(exponent)
        return sign * a, b

    def _survives(self, label: str, triples: Sequence[Triple], length: int) -> Array:
        """Where `a` is zero, `b` holds the factor of whichever term moves, so that a whole scan shares one column."""
        top = self._top
        large, opposite = self._power(top), self._power(top, -1)
        sums = [
            {each.small: self._power(top - each.gap), each.large: large, each.opposite: opposite} for each in triples
        ]
        a, b = _laid_out(sums, length)
        moving = len({each.small for each in triples}) > 1 and len({each.gap for each in triples}) == 1
        b[b == 0] = self._power(top - triples[0].gap)[1] if moving else large[1]
        got = self._target.pairs(label, a, b)
        self.designed.append(got if length == SHORT else _where_it_turns(got))
        return near(got.got, 2.0 ** (top - np.array([each.gap for each in triples])))

    def _run(self, label: str, sums: Sequence[Terms], length: int, evidence: list[Sums]) -> Sums:
        evidence.append(self._target.pairs(label, *_laid_out(sums, length)))
        return evidence[-1]


def _laid_out(sums: Sequence[Terms], length: int) -> tuple[Array, Array]:
    a, b = np.zeros((2, len(sums), length))
    for row, terms in enumerate(sums):
        for at, factors in terms.items():
            a[row, at], b[row, at] = factors
    return a, b


def _where_it_turns(sums: Sums) -> Sums:
    """Long sums are slow to predict, so only those of a scan are kept at which t first comes or goes."""
    turn = np.flatnonzero(np.diff(sums.got == 0))[:1]
    return sums.chosen(np.concatenate([turn, turn + 1]) if turn.size else np.arange(len(sums.got))[-1:])
