"""How far a chip that keeps its contract may lie from the reference, and its results held to that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from numerics import Array, Contract
from numerics.bounds import Ball
from registry.analysis.emulation import unit_for
from registry.ir.unit import exact
from registry.ops import Custom, Op

UNDECLARED = "the chip declares no contract, so no bound can be given"


@dataclass(frozen=True)
class Verdict:
    """Whether every element is within its bound, and the one that comes closest to it or goes furthest beyond."""

    within: bool
    reason: str
    result: int = 0
    index: tuple[int, ...] = ()
    error: float = 0
    bound: float = 0
    """Infinite where the chip's types may overflow, and with no contract."""
    ratio: float = 0
    """error / bound"""


def bounds(op: Op, operands: Sequence[Array], rows: int, contract: Contract) -> tuple[Array, ...]:
    """For each result and element, how far a conforming chip may lie from the reference.

    It is infinite where the chip's types may overflow.
    """
    return tuple(np.broadcast_to(ball.reach, ball.value.shape) for ball in analyse(op, operands, rows, contract))


def analyse(op: Op, operands: Sequence[Array], rows: int, contract: Contract) -> tuple[Ball, ...]:
    """The reference value of each result, with its bound."""
    with np.errstate(all="ignore"):
        results = op.bound_launch(unit_for(op, contract, rows), [Ball.of(np.asarray(array)) for array in operands])
        slack = contract.fused_slack if op.cls.kind in ("composite", "fused") else 1
        return results if slack == 1 else tuple(replace(ball, radius=ball.radius * slack) for ball in results)


def judge(op: Op, operands: Sequence[Array], results: Sequence[Array], rows: int, contract: Contract | None) -> Verdict:
    """Hold `results` to the contract. With none, only integers, infinities and NaN can be found wrong."""
    if contract is None:
        balls = tuple(_unbounded(value) for value in op.evaluate(operands, rows))
    else:
        balls = analyse(op, operands, rows, contract)
    if len(results) != len(balls):
        return _broken(f"there are {len(results)} results, not {len(balls)}")
    with np.errstate(all="ignore"):
        verdicts = [
            _worst(number, exact(got, type.dtype), ball, contract is not None)
            for number, (got, ball, type) in enumerate(zip(results, balls, op.types, strict=True))
        ]
    worst = max(verdicts, key=lambda verdict: (verdict.ratio, verdict.error))
    if isinstance(op, Custom) and not worst.within and worst.bound:
        return replace(worst, reason=worst.reason + op.definition.advice)
    return worst


def _unbounded(value: Array) -> Ball:
    return Ball.around(value, math.inf) if value.dtype == np.float64 else Ball(value)


def _broken(reason: str, result: int = 0) -> Verdict:
    return Verdict(False, reason, result, error=math.inf, ratio=math.inf)


def _worst(number: int, got: Array, ball: Ball, declared: bool) -> Verdict:
    if got.shape != ball.value.shape:
        return _broken(f"result {number} has the shape {list(got.shape)}, not {list(ball.value.shape)}", number)
    if not got.size:
        return Verdict(True, f"result {number} is empty", number)
    errors, radius = _errors(got, ball), np.broadcast_to(ball.radius, got.shape)
    ratios = np.where((errors == 0) | np.isinf(radius), 0, errors / radius)
    at = np.unravel_index(np.argmax(ratios if ratios.any() else errors), got.shape)
    index, error, bound, ratio = tuple(map(int, at)), float(errors[at]), float(radius[at]), float(ratios[at])

    found = f"result {number} at {list(index)} is {got[at]:.9g} where the meaning is {ball.value[at]:.9g}"
    if ratio > 1 and not 0 < bound < math.inf:
        reason = f"{found}, and must be exact" if np.isfinite(ball.value[at]) else f"{found}, which must come through"
    elif math.isinf(bound):
        reason = f"{found}; {'its types may overflow here, so there is no bound' if declared else UNDECLARED}"
    else:
        reason = f"{found}: off by {error:.3g}, {ratio:.3g} times the bound of {bound:.3g}" if error else "exact"
    return Verdict(ratio <= 1, reason, number, index, error, bound, ratio)


def _errors(got: Array, ball: Ball) -> Array:
    """NaN may stand for an infinity, and an infinity for NaN: neither passes for a number."""
    if got.dtype != np.float64:
        return np.where(got == ball.value, 0, np.maximum(np.abs(got.astype(np.float64) - ball.value), 1))
    errors = np.abs(got - ball.value)
    if np.isfinite(errors).all():
        return np.asarray(errors)
    excused = ~np.isfinite(got) & (ball.overflows | (~np.isfinite(ball.value) & (got != -ball.value)))
    return np.where(excused, 0, np.where(np.isnan(errors), np.inf, errors))
