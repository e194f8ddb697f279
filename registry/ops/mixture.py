"""The ops of a mixture of experts: choosing a few for each row, and multiplying by only those."""

from collections.abc import Mapping

import numpy as np

from numerics.dtypes import DType
from numerics.tensor import Tensor
from registry.ir.classes import ClassId
from registry.ir.node import Constant, Value
from registry.ir.types import TensorType
from registry.ops.base import Gather, MatMul, Reduce, Reshape, Transpose, fixed
from registry.ops.composite import Decomposable
from registry.ops.elementwise import And, Cast, Equal, Less, Or, Where, alike


def numbers(count: int) -> Value:
    """0, 1, ... up to `count`."""
    return Constant(Tensor.of(np.arange(count, dtype=np.int32)))


def as_row(x: Value) -> Value:
    return Reshape(x, (*x.type.shape[:-1], 1, x.type.shape[-1]))


def as_column(x: Value) -> Value:
    return Reshape(x, (*x.type.shape, 1))


def picked(x: Value, index: Value) -> Value:
    """x[..., index[..., j]] for each j."""
    taken = Equal(as_column(index), numbers(x.type.capacity[-1]))
    return Reshape(Reduce(Where(taken, *alike(as_row(x), 0)), "sum", len(x.type.shape)), index.type.shape)


class TopK(Decomposable):
    """The indices of the `k` largest along the last axis, in order. Of equals the first wins; NaN counts as +inf."""

    x: Value
    k: int

    @property
    def cls(self) -> ClassId:
        return ClassId.TOP_K

    def infer(self) -> TensorType:
        width = fixed(self, self.x, len(self.x.type.shape) - 1)
        self.require(1 <= self.k <= width, f"k is {self.k}, not from 1 to {width}")
        return TensorType((*self.like(self.x).shape[:-1], self.k), DType.I32)

    def parts(self) -> tuple[Value]:
        """An element's rank is the number of those that beat it."""
        shape, places = self.x.type.shape, numbers(self.x.type.capacity[-1])
        key = Where(Equal(self.x, self.x), *alike(self.x, np.inf))
        own, other = as_column(key), as_row(key)
        beaten = Or(Less(own, other), And(Equal(own, other), Less(places, as_column(places))))
        ranks = Reshape(Reduce(Cast(beaten, DType.I32), "sum", len(shape)), (*shape[:-1], 1, shape[-1]))
        found = Where(Equal(ranks, as_column(numbers(self.k))), *alike(places, 0))
        return (Reshape(Reduce(found, "sum", len(shape)), self.type.shape),)


class ExpertLinear(Decomposable):
    """Each row by the matrices that it has chosen[rows, picks] from weights[experts, n, k], giving [rows, picks, n].

    x is [rows, k], or [rows, picks, k] with a vector for each choice. The matrices that no row chose are not read.
    """

    x: Value
    weights: Value
    chosen: Value

    @property
    def cls(self) -> ClassId:
        return ClassId.EXPERT_PRODUCT

    def infer(self) -> TensorType:
        x, chosen = self.x.type.shape, self.chosen.type.shape
        self.require(len(self.weights.type.shape) == 3, "needs weights[experts, n, k]")
        self.require(len(chosen) == 2 and self.chosen.type.dtype.is_integer, "needs integers chosen[rows, picks]")
        fixed(self, self.chosen, 1)
        _, n, k = (fixed(self, self.weights, axis) for axis in range(3))
        self.require(x in ((chosen[0], k), (*chosen, k)), "needs x[rows, k] or x[rows, picks, k]")
        return TensorType((*chosen, n), self.like(self.x, self.weights).dtype)

    def indices(self) -> Mapping[Value, int]:
        return {self.chosen: self.weights.type.capacity[0]}

    def parts(self) -> tuple[Value]:
        vectors = self.x if len(self.x.type.shape) == 3 else as_row(self.x)
        matrices = Transpose(Gather(self.weights, self.chosen), (0, 1, 3, 2))
        return (Reshape(MatMul(as_row(vectors), matrices), self.type.shape),)
