"""The vector unit's instructions. f16 is widened as it is loaded, so floats are computed in f32."""

from functools import cache

from shims import DType, ops, vector
from shims.vector import Known, Routine, Vec, routine

same = routine(lambda x: x)
add = routine(lambda a, b: a + b)
quotient = routine(lambda a, b: vector.quotient(a, b))

BY_OP: dict[type, Routine] = {
    ops.Add: add,
    ops.Sub: routine(lambda a, b: a - b),
    ops.Mul: routine(lambda a, b: a * b),
    ops.Div: routine(lambda a, b: a / b),
    ops.Maximum: vector.maximum,
    ops.Minimum: vector.minimum,
    ops.Less: routine(lambda a, b: a < b),
    ops.Equal: routine(lambda a, b: a == b),
    ops.And: routine(lambda a, b: a & b),
    ops.Or: routine(lambda a, b: a | b),
    ops.Not: routine(lambda x: ~x),
    ops.Neg: routine(lambda x: -x),
    ops.Abs: routine(lambda x: vector.absolute(x)),
    ops.Sqrt: routine(lambda x: vector.sqrt(x)),
    ops.Exp: vector.exp,
    ops.Log: vector.log,
    ops.Tanh: vector.tanh,
    ops.Sigmoid: vector.sigmoid,
    ops.Erf: vector.erf,
    ops.Sin: routine(lambda x: vector.sin(x)),
    ops.Cos: routine(lambda x: vector.cos(x)),
    ops.Floor: vector.floor,
    ops.Round: routine(lambda x: vector.rint(x)),
    ops.Where: routine(lambda condition, a, b: vector.where(condition, a, b)),
}


def instruction(op: ops.Elementwise) -> Routine:
    if isinstance(op, ops.Div) and op.type.dtype.is_integer:
        return quotient
    return cast_to(op.dtype) if isinstance(op, ops.Cast) else BY_OP[type(op)]


@cache
def cast_to(dtype: DType) -> Routine:
    target = Known(dtype)

    @routine
    def cast(x: Vec) -> Vec:
        return vector.convert(x, target)

    return cast
