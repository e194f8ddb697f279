"""From a target to its arithmetic: experiments, a fit, and then a trial on random sums that the fit has not seen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from numerics import Arithmetic, Contract, DType, ShimsError
from registry.analysis.verdict import judge
from registry.ir.builder import GraphBuilder
from registry.ops import Linear
from shims.tools.probe.experiments import Experiments, Readings
from shims.tools.probe.fit import Fit, adder_questions, common_questions, ieee_questions
from shims.tools.probe.operands import Operands, find_operands
from shims.tools.probe.report import Agreement, Nearest, Trial, share_of
from shims.tools.probe.sums import COLUMNS, DISTRIBUTIONS, LENGTHS, LONG, MEDIUM, ROWS, SHORT, Sums, normal, same
from shims.tools.probe.targets import Target

FITTED = {SHORT: 64, MEDIUM: 8, LONG: 2}
TRIED = {SHORT: 896, MEDIUM: 80, LONG: 24}
"""By length: how many random sums of each distribution help to choose an arithmetic, and how many others test it."""
CLOSE = 0.75
"""An adder that predicts a larger share of the random sums is worth a second, thorough fit."""
FAVOUR_IEEE = 2
"""Some adder always mimics IEEE sums in an unknown order a little better. It must be this many times as good."""


@dataclass(frozen=True)
class Candidate:
    fit: Fit
    trials: tuple[Trial, ...]

    @property
    def arithmetic(self) -> Arithmetic:
        return self.fit.arithmetic

    @property
    def share(self) -> float:
        return share_of(self.trials)


@dataclass(frozen=True)
class Finding:
    chosen: Candidate
    agreement: Agreement
    nearest: Nearest | None
    notes: tuple[str, ...]
    tables: Sequence[Sums]
    """The random sums of the trials, whole."""


def find_arithmetic(target: Target, rng: np.random.Generator) -> Finding:
    target.require_a_matmul()
    repeatable = _is_repeatable(target, rng)
    operands = find_operands(target, repeatable, rng)
    experiments = Experiments(target, operands, rng)
    readings = experiments.read()
    tables = list(_random_tables(target, operands, rng))
    evidence = [*experiments.designed, *experiments.edges, *(each.cells(0, FITTED[each.length]) for each in tables)]

    def is_exact(candidate: Candidate) -> bool:
        designed = (each.predicted_by(candidate.arithmetic).all() for each in experiments.designed)
        return candidate.share == 1 and all(designed)

    candidates: list[Candidate] = []
    for fit in _fits(readings, operands, target.returns, evidence):
        candidates.append(Candidate(fit, _trials(fit.arithmetic, tables)))
        if is_exact(candidates[-1]):
            break
    else:
        close = max(candidates, key=lambda each: (each.share, each.arithmetic.adder is not None))
        if close.share > CLOSE and close.arithmetic.adder:  # it learns from its misses, and so needs a new trial
            fit = Fit(close.fit.questions, [*close.fit.evidence, *_missed(close.arithmetic, tables)], thorough=True)
            tables = list(_random_tables(target, operands, rng))
            candidates = [each for each in candidates if each is not close]
            candidates.append(Candidate(fit, _trials(fit.arithmetic, tables)))

    best = max(candidates, key=lambda each: each.share)
    agreement: Agreement = "exact"
    chosen: Candidate | None = candidates[-1]
    if not is_exact(candidates[-1]):
        ordered = sorted(candidates, key=_merit, reverse=True)
        credible = (each for each in ordered if _is_credible(each, readings))
        chosen = next((each for each in credible if _bounds_hold(each.arithmetic, tables)), None)
        agreement = "none" if chosen is None else "bounded"
    chosen = chosen or best
    nearest = Nearest(arithmetic=best.arithmetic, share=best.share) if best.share > chosen.share else None
    notes = [*_notes(chosen, agreement, repeatable, readings, experiments)]
    if (adder := best.arithmetic.adder) and (adder.terms, adder.promote_every) == (1, 1) and best.share > CLOSE:
        notes += ["An adder that moves each term to f32 rounds the product before adding it: there is no FMA."]
    return Finding(chosen, agreement, nearest, tuple(notes), tables)


def _is_repeatable(target: Target, rng: np.random.Generator) -> bool:
    a, b = map(target.given.round, normal(rng, SHORT))
    return bool(same(target.table("once", a, b).got, target.table("again", a, b).got).all())


def _random_tables(target: Target, operands: Operands, rng: np.random.Generator) -> Iterator[Sums]:
    """Normal values keep every bit of the given type. The others are such that only the sums round."""
    for length in LENGTHS:
        for distribution in DISTRIBUTIONS:
            rounded = target.given.round if distribution is normal else operands.round
            table = target.table(distribution.__name__, *map(rounded, distribution(rng, length)))
            if distribution is normal and np.isnan(table.got).any():
                raise ShimsError(f"{target.name} returned NaN for a sum of {length} products of values near 1")
            yield table


def _fits(readings: Readings, operands: Operands, returns: DType, evidence: Sequence[Sums]) -> Iterator[Fit]:
    """The likelier kind comes first. IEEE sums are slow to predict, and short ones settle all their questions."""
    common = common_questions(operands, returns, evidence)
    short = [each for each in evidence if each.length <= SHORT]
    adder = adder_questions(readings, common) if operands.dtype is not DType.F64 else []
    if adder and readings.terms > 1:
        yield Fit(adder, evidence)
    for accumulators in ieee_questions(readings):
        yield Fit([accumulators, *common], short)
    if adder and readings.terms == 1:
        yield Fit(adder, evidence)
    if adder and readings.aligned is None and readings.kept < DType.F32.floats.fraction_bits:
        alignment, running_sum, *rest = adder  # either may have lost the bits, and the one asked first takes the blame
        yield Fit([running_sum, alignment, *rest], evidence)


def _trials(arithmetic: Arithmetic, tables: Sequence[Sums]) -> tuple[Trial, ...]:
    trials = []
    for length in LENGTHS:
        batches = [each.cells(FITTED[length], TRIED[length]) for each in tables if each.length == length]
        got = arithmetic.dot(np.stack([each.a for each in batches]), np.stack([each.b for each in batches]))
        trials += [
            Trial(length=length, distribution=each.label, sums=len(row), predicted=int(same(row, each.got).sum()))
            for each, row in zip(batches, got, strict=True)
        ]
    return tuple(trials)


def _merit(candidate: Candidate) -> float:
    """Among inexact fits. One term at a time, rounded to nearest, is what IEEE's bounds already describe."""
    if (adder := candidate.arithmetic.adder) is None:
        return FAVOUR_IEEE * candidate.share
    return 0 if (adder.terms, adder.rounding, adder.result_bits) == (1, "nearest_even", None) else candidate.share


def _missed(arithmetic: Arithmetic, tables: Sequence[Sums]) -> Iterator[Sums]:
    for table in tables:
        tried = table.cells(FITTED[table.length], TRIED[table.length])
        yield tried.chosen(np.flatnonzero(~tried.predicted_by(arithmetic))[:4])


def _is_credible(candidate: Candidate, readings: Readings) -> bool:
    """The bounds of a coarse arithmetic excuse nearly anything, so the designed sums must have shown its coarseness."""
    if candidate.arithmetic.adder is not None:
        return readings.terms > 2 or candidate.share > CLOSE
    bits = candidate.arithmetic.accumulator.floats.fraction_bits
    return bits >= DType.F32.floats.fraction_bits or bits == readings.kept < readings.span


def _bounds_hold(arithmetic: Arithmetic, tables: Sequence[Sums]) -> bool:
    """A bound that allows anything even for short sums does not count."""
    contract = Contract(name="Probed", default=arithmetic)
    for each in tables:
        builder = GraphBuilder()
        op = Linear(builder.input("a", (ROWS, each.length), "f64"), builder.input("b", (COLUMNS, each.length), "f64"))
        verdict = judge(op, [each.a[:, 0], each.b[0]], [each.got], 1, contract)
        if not verdict.within or (verdict.bound == math.inf and (each.length, each.label) == (SHORT, "positive")):
            return False
    return True


def _notes(
    chosen: Candidate, agreement: Agreement, repeatable: bool, readings: Readings, experiments: Experiments
) -> Iterator[str]:
    if not repeatable:
        yield "The same call gave two different results, as stochastic rounding or atomic additions would."
    elif readings.kept == readings.span:
        yield (
            f"No bits were lost over the {readings.span} that these operands and results span, "
            "so groups, alignment and moves to f32 could not be read."
        )
    if agreement == "exact" or chosen.share == 1:
        batches = [*experiments.designed, *experiments.edges]
    else:
        batches = [each for each in experiments.edges if each.label.startswith(("subnormal", "operands"))]
    missed = dict.fromkeys(each.label for each in batches if not each.predicted_by(chosen.arithmetic).all())
    if missed:
        yield f"It mispredicts some of the sums that were designed to test: {'; '.join(missed)}."
