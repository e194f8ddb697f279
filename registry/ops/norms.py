"""Norms along the last axis."""

import math
from collections.abc import Sequence

import numpy as np

from numerics import Array
from registry.ir import ClassId, Decomposable, TensorType, Value
from registry.ir.op import fixed
from registry.ops.functions import Sqrt
from registry.ops.reductions import Reduce


class RmsNorm(Decomposable):
    """x / sqrt(mean(x * x) + eps) * gain, along the last axis."""

    x: Value
    gain: Value
    eps: float

    cls = ClassId.RMS_NORM

    def infer(self) -> TensorType:
        width = fixed(self, self.x, len(self.x.type.shape) - 1)
        self.require(self.gain.type.shape == (width,), f"the gain must be [{width}]")
        self.require(0 <= self.eps < math.inf, f"eps is {self.eps}")
        return self.like(self.x, self.gain)

    def parts(self) -> tuple[Value]:
        mean_square = Reduce(self.x * self.x, "mean", len(self.type.shape) - 1)
        return (self.x / Sqrt(mean_square + self.eps) * self.gain,)

    def reference(self, operands: Sequence[Array], rows: int) -> Array:
        x, gain = operands
        return np.asarray(_unit_rows(x, self.eps) * gain)


class LayerNorm(Decomposable):
    """(x - mean(x)) / sqrt(variance(x) + eps) * gain + bias, along the last axis."""

    x: Value
    gain: Value
    bias: Value
    eps: float

    cls = ClassId.LAYER_NORM

    def infer(self) -> TensorType:
        width = fixed(self, self.x, len(self.x.type.shape) - 1)
        self.require(self.gain.type.shape == self.bias.type.shape == (width,), f"the gain and bias must be [{width}]")
        self.require(0 <= self.eps < math.inf, f"eps is {self.eps}")
        return self.like(self.x, self.gain, self.bias)

    def parts(self) -> tuple[Value]:
        centred = self.x - Reduce(self.x, "mean", len(self.type.shape) - 1)
        return (RmsNorm(centred, self.gain, self.eps) + self.bias,)

    def reference(self, operands: Sequence[Array], rows: int) -> Array:
        x, gain, bias = operands
        return np.asarray(_unit_rows(x - x.sum(-1, keepdims=True) / x.shape[-1], self.eps) * gain + bias)


def _unit_rows(x: Array, eps: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps))
