"""Ops that a chip may run whole or leave to their parts."""

import math
from typing import Literal, TypeAlias, assert_never, get_args

import numpy as np

from numerics.dtypes import DType
from numerics.tensor import Tensor
from registry.ir.classes import ClassId
from registry.ir.node import Computed, Constant, Value
from registry.ir.types import TensorType, most
from registry.ops.base import Concat, MatMul, Reduce, Reshape, Slice, Transpose, extent, fixed
from registry.ops.elementwise import And, Erf, Exp, Less, Maximum, Not, Sigmoid, Sqrt, Tanh, Where, alike, cast

Activation: TypeAlias = Literal["silu", "relu", "gelu", "gelu_tanh"]


def counting(count: int) -> Value:
    """0, 1, 2, ... as i32."""
    return Constant(Tensor.computed((count,), DType.I32, lambda: np.arange(count)))


class Decomposable(Computed):
    def parts(self) -> tuple[Value, ...]:
        """The op's results, built from simpler ops on the same operands."""
        raise NotImplementedError

    def like(self, x: Value, *others: Value) -> TensorType:
        dtype = x.type.dtype
        self.require(dtype.is_float and all(other.type.dtype is dtype for other in others), "needs floats of one dtype")
        return TensorType(x.type.shape, dtype)


class Activate(Decomposable):
    x: Value
    kind: Activation

    @property
    def cls(self) -> ClassId:
        return ClassId.ACTIVATION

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


class Softmax(Decomposable):
    x: Value
    axis: int

    @property
    def cls(self) -> ClassId:
        return ClassId.SOFTMAX

    def infer(self) -> TensorType:
        extent(self, self.x, self.axis)
        return self.like(self.x)

    def parts(self) -> tuple[Value]:
        if self.type.shape[self.axis] == 0:
            return (self.x,)
        weights = Exp(self.x - Reduce(self.x, "max", self.axis))
        return (weights / Reduce(weights, "sum", self.axis),)


class RmsNorm(Decomposable):
    """x / sqrt(mean(x * x) + eps) * gain, along the last axis."""

    x: Value
    gain: Value
    eps: float

    @property
    def cls(self) -> ClassId:
        return ClassId.RMS_NORM

    def infer(self) -> TensorType:
        width = fixed(self, self.x, len(self.x.type.shape) - 1)
        self.require(self.gain.type.shape == (width,), f"the gain must be [{width}]")
        self.require(0 <= self.eps < math.inf, f"eps is {self.eps}")
        return self.like(self.x, self.gain)

    def parts(self) -> tuple[Value]:
        mean_square = Reduce(self.x * self.x, "mean", len(self.type.shape) - 1)
        return (self.x / Sqrt(mean_square + self.eps) * self.gain,)


class LayerNorm(Decomposable):
    """(x - mean(x)) / sqrt(variance(x) + eps) * gain + bias, along the last axis."""

    x: Value
    gain: Value
    bias: Value
    eps: float

    @property
    def cls(self) -> ClassId:
        return ClassId.LAYER_NORM

    def infer(self) -> TensorType:
        width = fixed(self, self.x, len(self.x.type.shape) - 1)
        self.require(self.gain.type.shape == self.bias.type.shape == (width,), f"the gain and bias must be [{width}]")
        self.require(0 <= self.eps < math.inf, f"eps is {self.eps}")
        return self.like(self.x, self.gain, self.bias)

    def parts(self) -> tuple[Value]:
        centred = self.x - Reduce(self.x, "mean", len(self.type.shape) - 1)
        return (RmsNorm(centred, self.gain, self.eps) + self.bias,)


class Rotate(Decomposable):
    """Rotary positions: in each head of x[rows, heads, 2n], turn the pair (i, n + i) by cos and sin[rows, n]."""

    x: Value
    cos: Value
    sin: Value

    @property
    def cls(self) -> ClassId:
        return ClassId.ROTATION

    def infer(self) -> TensorType:
        x = self.x.type.shape
        self.require(len(x) == 3 and fixed(self, self.x, 2) % 2 == 0, "needs x[rows, heads, 2n]")
        fixed(self, self.x, 1)
        self.require(self.cos.type.shape == self.sin.type.shape == (x[0], most(x[2]) // 2), "needs angles [rows, n]")
        return self.like(self.x, self.cos, self.sin)

    def parts(self) -> tuple[Value]:
        rows, half = self.cos.type.shape[0], self.cos.type.capacity[1]
        cos, sin = (Reshape(angle, (rows, 1, half)) for angle in (self.cos, self.sin))
        a, b = Slice(self.x, 2, 0, half), Slice(self.x, 2, half, 2 * half)
        return (Concat((a * cos - b * sin, b * cos + a * sin), 2),)


class Attending(Decomposable):
    """Queries [rows, heads, d] against keys [slots, groups, d] and values [slots, groups, e].

    Row r sees the slots from start[r] up to, not including, stop[r]; no other is read. That spells
    causal masks of either alignment, windows, and rows of different sequences. A row that sees nothing
    gives zeros. Each run of heads / groups heads shares its keys and values.

    A score is scale * (query . key). With a soft `cap`, it then becomes cap * tanh(score / cap).
    """

    queries: Value
    keys: Value
    values: Value
    start: Value
    stop: Value
    scale: float
    cap: float | None = None

    def infer(self) -> TensorType:
        self.require(self.cap is None or 1e-30 <= self.cap <= 1e30, f"the cap is {self.cap}, not from 1e-30 to 1e30")
        q, k, v = self.queries.type, self.keys.type, self.values.type
        self.require(all(len(t.shape) == 3 and t.dtype.is_float for t in (q, k, v)), "needs floats of rank 3")
        heads, groups = fixed(self, self.queries, 1), fixed(self, self.keys, 1)
        fixed(self, self.keys, 0)
        self.require(groups > 0 and heads % groups == 0, "the query heads must be a multiple of the key heads")
        self.require(k.shape[2] == fixed(self, self.queries, 2), "queries and keys must be equally wide")
        self.require(k.shape[:2] == v.shape[:2], "keys and values must have the same slots and heads")
        for edge in self.start.type, self.stop.type:
            self.require(edge.shape == q.shape[:1] and edge.dtype is DType.I32, "start and stop must be i32[rows]")
        return TensorType((q.shape[0], heads, fixed(self, self.values, 2)), q.dtype)


class Attention(Attending):
    @property
    def cls(self) -> ClassId:
        return ClassId.ATTENTION

    def parts(self) -> tuple[Value]:
        rows, dtype = self.type.shape[0], self.type.dtype
        slots, groups, width = self.keys.type.capacity
        _, heads, out = self.type.capacity
        slot = counting(slots)
        start, stop = Reshape(self.start, (rows, 1)), Reshape(self.stop, (rows, 1))
        seen = And(Not(Less(slot, start)), Less(slot, stop))

        def by_group(x: Value, order: tuple[int, ...]) -> Value:
            return Transpose(Reshape(cast(x, dtype), (slots, groups, 1, x.type.shape[2])), order)

        def unless_unseen(x: Value, axis: int) -> Value:
            """Zeros in place of the rows of x that no row sees (axis 0), or that see no slot (axis 1)."""
            if seen.type.size == 0:
                return x
            return Where(Reshape(Reduce(seen, "max", axis), (x.type.shape[0], 1, 1)), *alike(x, 0))

        queries = Transpose(Reshape(self.queries, (rows, groups, heads // groups, width)), (1, 2, 0, 3))
        scores = MatMul(queries, by_group(self.keys, (1, 2, 3, 0))) * self.scale
        if self.cap is not None:
            scores = Tanh(scores / self.cap) * self.cap
        weights = Softmax(Where(seen, *alike(scores, -math.inf)), 3)
        mixed = MatMul(weights, by_group(unless_unseen(self.values, 0), (1, 2, 0, 3)))
        return (unless_unseen(Reshape(Transpose(mixed, (2, 0, 1, 3)), (rows, heads, out)), 1),)
