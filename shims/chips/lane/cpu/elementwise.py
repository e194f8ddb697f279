"""Each elementwise op on a CPU: the vector code that computes it, and the error that the contract declares."""

from typing import assert_never

from numerics import Approximation, Arithmetic
from registry import ops

ULP = 2.0**-23
ARITHMETIC = Arithmetic(
    functions={
        "exp": Approximation(relative=1.5 * ULP),
        "log": Approximation(relative=2.5 * ULP),
        "sigmoid": Approximation(relative=3 * ULP),
        "tanh": Approximation(relative=4 * ULP),
        "erf": Approximation(relative=5 * ULP),
        "erfc": Approximation(relative=5 * ULP, absolute=2.0**-149),
        "sin": Approximation(relative=2.0**-34, absolute=2.0**-46),
        "cos": Approximation(relative=2.0**-34, absolute=2.0**-46),
    }
)


def expression(op: ops.Elementwise, *operands: str) -> str:
    """Source code for the op, given the names of its operands."""
    from shims import vector  # this loads numba, which asking for the contract must not
    from shims.vector.frontend import Builtin

    def call(function: Builtin, *constants: str) -> str:
        return f"{function.__name__}({', '.join(operands + constants)})"

    a, b = operands[0], operands[-1]
    match op:
        case ops.Add():
            return f"{a} + {b}"
        case ops.Sub():
            return f"{a} - {b}"
        case ops.Mul():
            return f"{a} * {b}"
        case ops.Div():
            return call(vector.quotient) if op.type.dtype.is_integer else f"{a} / {b}"
        case ops.Neg():
            return f"-{a}"
        case ops.Less():
            return f"{a} < {b}"
        case ops.Equal():
            return f"{a} == {b}"
        case ops.And():
            return f"{a} & {b}"
        case ops.Or():
            return f"{a} | {b}"
        case ops.Not():
            return f"~{a}"
        case ops.Abs():
            return call(vector.absolute)
        case ops.Maximum():
            return call(vector.maximum)
        case ops.Minimum():
            return call(vector.minimum)
        case ops.Where():
            return call(vector.where)
        case ops.Exp():
            return call(vector.exp)
        case ops.Log():
            return call(vector.log)
        case ops.Sqrt():
            return call(vector.sqrt)
        case ops.Tanh():
            return call(vector.tanh)
        case ops.Sigmoid():
            return call(vector.sigmoid)
        case ops.Erf():
            return call(vector.erf)
        case ops.Erfc():
            return call(vector.erfc)
        case ops.Sin():
            return call(vector.sin)
        case ops.Cos():
            return call(vector.cos)
        case ops.Floor():
            return call(vector.floor)
        case ops.Round():
            return call(vector.rint)
        case ops.Cast(_, dtype):
            return call(vector.convert, dtype.name)
        case _:
            assert_never(op)
