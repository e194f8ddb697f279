"""Errors carried through an elementwise op."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import assert_never, cast

import numpy as np

from numerics.bounds import Ball, approximated, monotone, rounded, stored
from numerics.contract import Approximation, Arithmetic, Function
from numerics.dtypes import Array, DType
from numerics.rounding import Rounding
from registry import ops
from registry.analysis.reference import meaning


def elementwise(op: ops.Elementwise, value: Array, operands: Sequence[Ball], arithmetic: Arithmetic) -> Ball:
    """`value` is the op's meaning. An integer or a bool is either right or in doubt, with an infinite radius."""
    accumulator = Rounding.of(arithmetic, arithmetic.accumulator)
    a, b = operands[0], operands[-1]
    if not any(x.type.dtype.is_float for x in (op, *op.operands)):
        return Ball(value).freed(_any([x.reach > 0 for x in operands]))

    def function(*values: Array) -> Array:
        return meaning(op, values)[0]

    match op:
        case ops.Add() | ops.Sub():
            ball = rounded(Ball.around(value, a.reach + b.reach), accumulator)
        case ops.Mul():
            ball = rounded(Ball.around(value, np.abs(a.value) * b.reach + a.reach * b.size), accumulator)
            ball = ball.overflowing(np.isinf(value) & (_near_zero(a) | _near_zero(b)))
        case ops.Div():
            carried = (a.reach + np.abs(value) * b.reach) / np.maximum(np.abs(b.value) - b.reach, 0)
            ball = rounded(Ball.around(value, carried), accumulator, steps=2)  # it may multiply by a reciprocal
            ball = ball.overflowing(np.isinf(value) & (_near_zero(a) | _near_zero(b)))
        case ops.Neg() | ops.Abs():
            return stored(replace(a, value=value), accumulator)
        case ops.Maximum() | ops.Minimum():
            ball = stored(monotone(value, function, a, b), accumulator)
        case ops.Exp() | ops.Log() | ops.Sqrt() | ops.Tanh() | ops.Sigmoid() | ops.Erf():
            error = arithmetic.functions.get(cast(Function, op.mnemonic), Approximation())
            ball = rounded(approximated(monotone(value, function, a), error), accumulator)
        case ops.Sin() | ops.Cos():  # neither is ever steeper than 1
            error = arithmetic.functions.get(cast(Function, op.mnemonic), Approximation())
            ball = rounded(approximated(Ball.around(value, np.minimum(a.reach, 2)), error), accumulator)
        case ops.Floor() | ops.Round():
            ball = stored(monotone(value, function, a), accumulator)
        case ops.Less() | ops.Equal():
            doubt = a.reach + b.reach
            return Ball(value).freed(np.isinf(doubt) | ((doubt > 0) & (np.abs(a.value - b.value) <= doubt)))
        case ops.And() | ops.Or() | ops.Not():
            raise AssertionError("logic has no float operands")
        case ops.Where():
            return stored(_chosen(value, *operands), accumulator)
        case ops.Cast(_, dtype):
            if dtype.is_float:
                return converted(value, a, Rounding.of(arithmetic, dtype))
            if dtype is DType.BOOL:
                return Ball(value).freed(_near_zero(a))
            return Ball(value).freed(np.isinf(a.reach) | (monotone(value, function, a).radius > 0))
        case _:
            assert_never(op)
    return _beyond_finite(ball, operands, accumulator)


def converted(value: Array, x: Ball, to: Rounding) -> Ball:
    """`value` is x rounded to the nearest of a float type. The chip's x may lie across a tie from the exact one."""
    source = replace(x, value=np.asarray(x.value, np.float64))
    if to == Rounding(to.dtype):
        ball = monotone(value, to, source)
    else:
        ball = Ball.around(value, stored(source, to).reach + np.abs(value - source.value))
    return _beyond_finite(replace(ball, held=to.dtype), [source], to)


def _chosen(value: Array, condition: Ball, a: Ball, b: Ball) -> Ball:
    chosen = Ball(value, np.where(condition.value, a.reach, b.reach), held=a.held if a.held is b.held else None)
    if not (doubt := condition.reach > 0).any():
        return chosen
    either = np.abs(a.value - b.value) + np.maximum(a.reach, b.reach)
    return Ball(value, np.where(doubt, np.where(np.isnan(either), np.inf, either), chosen.radius))


def _beyond_finite(ball: Ball, operands: Sequence[Ball], to: Rounding) -> Ball:
    """An infinity or NaN that comes in must go out. One that arises here may not, if the chip's operands differ."""
    finite = [np.isfinite(x.value) for x in operands]
    inherited = _any([~ok & np.isfinite(x.radius) for ok, x in zip(finite, operands, strict=True)])
    moved = _any([x.reach > 0 for x in operands]) | to.clamps
    unbounded = _any([np.isinf(x.reach) for x in operands])
    ball = ball.overflowing(unbounded & np.isinf(ball.value))
    return ball.freed(np.where(np.isfinite(ball.value), unbounded, moved & ~inherited))


def _near_zero(x: Ball) -> Array:
    """Where the chip's value may be zero, or have the other sign."""
    return np.asarray((x.reach > 0) & ~(np.abs(x.value) > x.reach))


def _any(masks: Sequence[Array]) -> Array:
    return np.asarray(reduce(np.logical_or, masks))
