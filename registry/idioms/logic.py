"""Comparisons, choices and tests. A plain number takes the dtype of the value beside it."""

import math
from typing import TypeAlias

from numerics import DType
from registry.idioms.constants import full
from registry.idioms.shapes import dims
from registry.ir import Value
from registry.ops import Abs, And, Equal, Less, Maximum, Minimum, Not, Or, Where
from registry.ops.elementwise import alike

Operand: TypeAlias = Value | float


def equal(a: Operand, b: Operand) -> Value:
    return Equal(*alike(a, b))


def not_equal(a: Operand, b: Operand) -> Value:
    return Not(equal(a, b))


def less(a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    return And(Not(a), b) if a.type.dtype is DType.BOOL else Less(a, b)


def less_equal(a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    return Or(Less(a, b), Equal(a, b)) if a.type.dtype.is_float else Not(less(b, a))


def greater(a: Operand, b: Operand) -> Value:
    return less(b, a)


def greater_equal(a: Operand, b: Operand) -> Value:
    return less_equal(b, a)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return Where(condition, *alike(a, b))


def maximum(a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    return Or(a, b) if a.type.dtype is DType.BOOL else Maximum(a, b)


def minimum(a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    return And(a, b) if a.type.dtype is DType.BOOL else Minimum(a, b)


def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    """Where the two cross, `high` wins."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def xor(a: Operand, b: Operand) -> Value:
    """Of bools, or of each bit of integers."""
    a, b = alike(a, b)
    return And(Or(a, b), Not(And(a, b)))


def isnan(x: Value) -> Value:
    return not_equal(x, x)


def isinf(x: Value, positive: bool = True, negative: bool = True) -> Value:
    if not (x.type.dtype.is_float and (positive or negative)):
        return full(dims(x), False, DType.BOOL)
    return equal(Abs(x) if positive and negative else x if positive else -x, math.inf)


def isfinite(x: Value) -> Value:
    return less(Abs(x), math.inf) if x.type.dtype.is_float else full(dims(x), True, DType.BOOL)


def signbit(x: Value) -> Value:
    """Whether it is negative, as -0.0 is. NaN is not."""
    return Or(less(x, 0), less(1 / x, 0)) if x.type.dtype.is_float else less(x, 0)
