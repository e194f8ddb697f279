"""Activation functions and softmax."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, assert_never, get_args

import numpy as np

from numerics import Array
from numerics.bounds import Ball, growth
from numerics.summation import rises
from registry.ir import ClassId, Decomposable, TensorType, Value
from registry.ir.op import extent
from registry.ir.unit import Unit
from registry.ops.elementwise import Maximum, alike
from registry.ops.functions import Erf, Exp, Sigmoid, Tanh, erf, sigmoid
from registry.ops.reductions import Reduce

Activation: TypeAlias = Literal["silu", "relu", "gelu", "gelu_tanh"]


class Activate(Decomposable):
    """SiLU, ReLU, or GELU: exact, or by its tanh approximation."""

    x: Value
    kind: Activation

    cls = ClassId.ACTIVATION

    def infer(self) -> TensorType:
        self.require(self.kind in get_args(Activation), f"the kinds are {', '.join(get_args(Activation))}")
        return self.like(self.x)

    def parts(self) -> tuple[Value]:
        x = self.x
        match self.kind:
            case "silu":
                return (x * Sigmoid(x),)
            case "relu":
                return (Maximum(*alike(x, 0)),)
            case "gelu":
                return (x * 0.5 * (Erf(x * math.sqrt(0.5)) + 1),)
            case "gelu_tanh":
                return (x * 0.5 * (Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1),)
            case _:
                assert_never(self.kind)

    def reference(self, operands: Sequence[Array], rows: int) -> Array:
        (x,) = operands
        match self.kind:
            case "silu":
                gate = sigmoid(x)
            case "relu":
                return np.asarray(np.maximum(x, 0))
            case "gelu":
                gate = (1 + erf(x / math.sqrt(2))) / 2
            case "gelu_tanh":
                gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
            case _:
                assert_never(self.kind)
        return np.asarray(x * gate)


class Softmax(Decomposable):
    """exp(x) / sum(exp(x)), along one axis."""

    x: Value
    axis: int

    cls = ClassId.SOFTMAX

    def infer(self) -> TensorType:
        extent(self, self.x, self.axis)
        return self.like(self.x)

    def parts(self) -> tuple[Value]:
        if self.type.shape[self.axis] == 0:
            return (self.x,)
        weights = Exp(self.x - Reduce(self.x, "max", self.axis))
        return (weights / Reduce(weights, "sum", self.axis),)

    def reference(self, operands: Sequence[Array], rows: int) -> Array:
        return softmax(operands[0], self.axis)

    def bound(self, unit: Unit, value: Array, operands: Sequence[Ball]) -> Ball:
        """A kernel may take the sum online. On a ramp, each of its rescalings errs in the same way."""
        ball = super().bound(unit, value, operands)
        if ball.likely is None:
            return ball
        each = unit.error_of("exp").relative + growth(unit.accumulator, 2)
        rescaling = rises(np.moveaxis(operands[0].value, self.axis, -1)) * each * value
        return ball.tightened(ball.likely.excess - rescaling, ball.likely.deviation)


def softmax(x: Array, axis: int) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(weights / weights.sum(axis, keepdims=True))
