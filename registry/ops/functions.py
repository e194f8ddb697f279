"""The elementwise functions of one float. Each is a row of the table at the end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, TypeAlias

import numpy as np

from numerics import Array, contract
from numerics.bounds import Ball, approximated, monotone, rounded, stored
from registry.ir import TensorType, Value
from registry.ir.unit import Unit
from registry.ops.elementwise import Pointwise, beyond_finite

OnArray: TypeAlias = Callable[[Array], Array]
Carry: TypeAlias = Callable[[Array, OnArray, Ball], Ball]
"""(f(x), f, x with its error) to f(x) with the error that it takes over from x"""


class _Function(Pointwise):
    """`carry` follows from its shape. `error` is its name in a contract, or `None` if a chip computes it exactly."""

    x: Value

    _carry: ClassVar[Callable[..., Ball]]
    declared_as: ClassVar[contract.Function | None]

    def __init_subclass__(
        cls, reference: OnArray | None = None, carry: Carry | None = None, error: contract.Function | None = None
    ) -> None:
        super().__init_subclass__(reference)
        if carry is not None:  # else it is a subclass of a row, and inherits that
            cls._carry, cls.declared_as = staticmethod(carry), error

    def infer(self) -> TensorType:
        self.require(self.x.type.dtype.is_float, "needs floats")
        return self.giving(self.x.type.dtype)

    def emulate(self, unit: Unit, operands: Sequence[Array]) -> Array:
        name = self.declared_as
        return unit.apply(name, self._function, *operands) if name else super().emulate(unit, operands)

    def _bound_floats(self, unit: Unit, value: Array, *operands: Ball) -> Ball:
        name, to = self.declared_as, unit.accumulator
        ball = self._carry(value, self._function, *operands)
        ball = rounded(approximated(ball, unit.error_of(name)), to) if name else stored(ball, to)
        return beyond_finite(ball, operands, to)


def rising(value: Array, function: OnArray, x: Ball) -> Ball:
    return monotone(value, function, x)


def falling(value: Array, function: OnArray, x: Ball) -> Ball:
    return replace(monotone(-value, lambda edge: -function(edge), x), value=value)


def wave(value: Array, function: OnArray, x: Ball) -> Ball:
    """It is never steeper than 1, and stays between -1 and 1."""
    return Ball.around(value, np.minimum(x.reach, 2))


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.maximum(small, x >= 0) / (1 + small))


erf: OnArray = np.vectorize(math.erf, otypes=[np.float64])
erfc: OnArray = np.vectorize(math.erfc, otypes=[np.float64])


# fmt: off
class Exp(_Function, reference=np.exp, carry=rising, error="exp"): ...
class Log(_Function, reference=np.log, carry=rising, error="log"): ...
class Sqrt(_Function, reference=np.sqrt, carry=rising, error="sqrt"): ...
class Tanh(_Function, reference=np.tanh, carry=rising, error="tanh"): ...
class Sigmoid(_Function, reference=sigmoid, carry=rising, error="sigmoid"): ...
class Erf(_Function, reference=erf, carry=rising, error="erf"): ...
class Erfc(_Function, reference=erfc, carry=falling, error="erfc"): ...
class Sin(_Function, reference=np.sin, carry=wave, error="sin"): ...
class Cos(_Function, reference=np.cos, carry=wave, error="cos"): ...
class Floor(_Function, reference=np.floor, carry=rising, error=None): ...
class Round(_Function, reference=np.rint, carry=rising, error=None):
    """To the nearest whole number, ties to even."""
# fmt: on


Function: TypeAlias = Exp | Log | Sqrt | Tanh | Sigmoid | Erf | Erfc | Sin | Cos | Floor | Round
