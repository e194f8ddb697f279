"""Rotary position embedding (RoPE)."""

from collections.abc import Sequence

import numpy as np

from numerics import Array
from registry.ir import ClassId, Decomposable, TensorType, Value, most
from registry.ir.op import fixed
from registry.ops.moves import Concat, Reshape, Slice


class Rotate(Decomposable):
    """RoPE: in each head of x[rows, heads, 2n], turn the pair (i, n + i) by cos and sin[rows, n]."""

    x: Value
    cos: Value
    sin: Value

    cls = ClassId.ROTATION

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

    def reference(self, operands: Sequence[Array], rows: int) -> Array:
        a, b = np.split(operands[0], 2, axis=2)
        cos, sin = (angle[:, None] for angle in operands[1:])
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2)
