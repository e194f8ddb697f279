"""The base ops that are not elementwise: reductions, products, moves, gather and scatter."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Literal, TypeAlias, get_args

from numerics.dtypes import DType
from registry.ir.classes import ClassId
from registry.ir.node import Computed, Value
from registry.ir.types import Dim, Rows, Shape, TensorType, broadcast, most, show

Reduction: TypeAlias = Literal["sum", "mean", "max", "min"]


def _with(shape: Shape, axis: int, *dims: Dim) -> Shape:
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def extent(op: Computed, x: Value, axis: int) -> Dim:
    op.require(0 <= axis < len(x.type.shape), f"there is no axis {axis}")
    return x.type.shape[axis]


def fixed(op: Computed, x: Value, axis: int) -> int:
    dim = extent(op, x, axis)
    op.require(not isinstance(dim, Rows), f"axis {axis} must have a fixed size")
    return most(dim)


class Reduce(Computed):
    """Along one axis, which is kept with size 1."""

    x: Value
    kind: Reduction
    axis: int

    @property
    def cls(self) -> ClassId:
        return ClassId.REDUCE

    def infer(self) -> TensorType:
        dtype = self.x.type.dtype
        self.require(self.kind in get_args(Reduction), f"the kinds are {', '.join(get_args(Reduction))}")
        self.require(extent(self, self.x, self.axis) != 0 or self.kind in ("sum", "mean"), "the axis is empty")
        self.require(dtype.is_float or self.kind != "mean", "a mean needs floats")
        self.require(dtype is not DType.BOOL or self.kind != "sum", "a sum needs numbers")
        return TensorType(_with(self.x.type.shape, self.axis, 1), dtype)


class _Product(Computed):
    @property
    def cls(self) -> ClassId:
        return ClassId.PRODUCT

    def giving(self, shape: Shape) -> TensorType:
        dtypes = {operand.type.dtype for operand in self.operands}
        self.require(len(dtypes) == 1 and next(iter(dtypes)).is_float, "needs floats of one dtype")
        return TensorType(shape, dtypes.pop())


class Linear(_Product):
    """x[..., k] by weight[n, k], transposed."""

    x: Value
    weight: Value

    def infer(self) -> TensorType:
        x, weight = self.x.type.shape, self.weight.type.shape
        self.require(len(weight) == 2 and x[-1:] == weight[1:], "needs x[..., k] and weight[n, k]")
        return self.giving((*x[:-1], weight[0]))


class MatMul(_Product):
    """a[..., m, k] by b[..., k, n]. The leading axes broadcast."""

    a: Value
    b: Value

    def infer(self) -> TensorType:
        a, b = self.a.type.shape, self.b.type.shape
        self.require(len(a) >= 2 and len(b) >= 2 and a[-1] == b[-2], "needs a[..., m, k] and b[..., k, n]")
        batch = broadcast(a[:-2], b[:-2])
        self.require(batch is not None, "the leading axes do not broadcast")
        return self.giving((*(batch or ()), a[-2], b[-1]))


class _Move(Computed):
    @property
    def cls(self) -> ClassId:
        return ClassId.MOVE

    def giving(self, shape: Shape) -> TensorType:
        return TensorType(shape, self.operands[0].type.dtype)


def _runs(shape: Shape) -> list[Dim]:
    """The shape with neighbouring fixed sizes multiplied together."""
    cuts = [-1, *(axis for axis, dim in enumerate(shape) if isinstance(dim, Rows)), len(shape)]
    sizes = [prod(map(most, shape[start + 1 : stop])) for start, stop in pairwise(cuts)]
    return [*sizes, *(shape[axis] for axis in cuts[1:-1])]


class Reshape(_Move):
    """A run-time row count stays an axis of its own."""

    x: Value
    shape: Shape

    def infer(self) -> TensorType:
        self.require(_runs(self.shape) == _runs(self.x.type.shape), f"cannot become {show(self.shape)}")
        return self.giving(self.shape)


class Transpose(_Move):
    x: Value
    order: tuple[int, ...]

    def infer(self) -> TensorType:
        shape = self.x.type.shape
        self.require(sorted(self.order) == list(range(len(shape))), f"{self.order} is not an order of its axes")
        return self.giving(tuple(shape[axis] for axis in self.order))


class Slice(_Move):
    """The indices `range(start, stop, step)` of one axis."""

    x: Value
    axis: int
    start: int
    stop: int
    step: int = 1

    def infer(self) -> TensorType:
        size = fixed(self, self.x, self.axis)
        self.require(self.step != 0, "the step is 0")
        taken = range(self.start, self.stop, self.step)
        self.require(not taken or (0 <= taken[0] < size and 0 <= taken[-1] < size), f"{taken} leaves the axis")
        return self.giving(_with(self.x.type.shape, self.axis, len(taken)))


class Concat(_Move):
    pieces: tuple[Value, ...]
    axis: int

    def infer(self) -> TensorType:
        size = sum(fixed(self, piece, self.axis) for piece in self.pieces)
        kinds = {(_with(piece.type.shape, self.axis, size), piece.type.dtype) for piece in self.pieces}
        self.require(len(kinds) == 1, "needs pieces that agree in dtype and in every other axis")
        return self.giving(kinds.pop()[0])


class Broadcast(_Move):
    x: Value
    shape: Shape

    def infer(self) -> TensorType:
        self.require(broadcast(self.x.type.shape, self.shape) == self.shape, f"cannot become {show(self.shape)}")
        return self.giving(self.shape)


class LastRow(_Move):
    """x[-1:]"""

    x: Value

    def infer(self) -> TensorType:
        self.require(extent(self, self.x, 0) != 0, "there are no rows")
        return self.giving(_with(self.x.type.shape, 0, 1))


class Copy(_Move):
    """The same values in memory of their own. The planner inserts it to save what an op would overwrite."""

    x: Value

    def infer(self) -> TensorType:
        return replace(self.x.type, quant=None)


class Relayout(_Move):
    """The same values, quantized or not, in another layout. The planner inserts it where a chip asks."""

    x: Value
    layout: str | None

    def infer(self) -> TensorType:
        return replace(self.x.type, layout=self.layout)


class Transfer(Copy):
    """The same values on the other chip. The planner inserts it and runs it itself; no chip is asked."""

    def infer(self) -> TensorType:
        return replace(self.x.type, layout=None)


class Gather(Computed):
    """table[index]. An index outside the table is an error, a negative one too."""

    table: Value
    index: Value

    @property
    def cls(self) -> ClassId:
        return ClassId.GATHER

    def infer(self) -> TensorType:
        fixed(self, self.table, 0)
        self.require(self.index.type.dtype.is_integer, "the index must hold integers")
        return TensorType(self.index.type.shape + self.table.type.shape[1:], self.table.type.dtype)

    def indices(self) -> Mapping[Value, int]:
        return {self.index: self.table.type.capacity[0]}


class Scatter(Computed):
    """`target` with target[index[i]] = rows[i], in order. Floats take the target's type."""

    target: Value
    index: Value
    rows: Value

    @property
    def cls(self) -> ClassId:
        return ClassId.SCATTER

    def infer(self) -> TensorType:
        target, index, rows = self.target.type, self.index.type, self.rows.type
        fixed(self, self.target, 0)
        self.require(index.dtype.is_integer and len(index.shape) == 1, "the index must be a vector of integers")
        self.require(rows.shape == index.shape + target.shape[1:], "needs one row of the target for each index")
        self.require(rows.dtype is target.dtype or (rows.dtype.is_float and target.dtype.is_float), "the dtypes differ")
        return TensorType(target.shape, target.dtype)

    def overwrites(self) -> Mapping[int, int]:
        return {0: 0}

    def indices(self) -> Mapping[Value, int]:
        return {self.index: self.target.type.capacity[0]}


Move: TypeAlias = Reshape | Transpose | Slice | Concat | Broadcast | LastRow | Copy | Relayout
