"""The scatter whose updates combine with what is there, as in `index_add` and the gradient of a gather."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import inf, isqrt, prod
from typing import Literal, TypeAlias, get_args

import numpy as np

from numerics import Array, DType
from numerics.bounds import Ball, growth, stored, summed
from registry.ir import ClassId, Decomposable, TensorType, Value
from registry.ir.op import fixed
from registry.ir.unit import Counts, Run, Unit
from registry.ops.elementwise import Add, And, Equal, Maximum, Minimum, Mul, Or, Where, alike, cast
from registry.ops.moe import numbers
from registry.ops.moves import Concat, Gather, Reshape, Scatter, Slice
from registry.ops.reductions import Reduce

Combine: TypeAlias = Literal["sum", "prod", "max", "min"]

_UFUNCS: Mapping[Combine, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_PAIRS: Mapping[Combine, Callable[[Value, Value], Value]] = {"sum": Add, "prod": Mul, "max": Maximum, "min": Minimum}
MOST_AT_ONCE = 1 << 27
"""The decomposition takes all the updates together, if that needs no larger a table of comparisons than this."""
PIECE = 1 << 22
"""Otherwise it takes them in pieces, with a table of this size for each."""


class ScatterReduce(Decomposable):
    """`target`, with each rows[i] combined into target[index[i]]. The order is the chip's; NaN wins an extreme."""

    target: Value
    index: Value
    rows: Value
    kind: Combine

    cls = ClassId.SCATTER_REDUCE

    def infer(self) -> TensorType:
        target, index, rows = self.target.type, self.index.type, self.rows.type
        self.require(self.kind in get_args(Combine), f"the kinds are {', '.join(get_args(Combine))}")
        self.require(index.dtype.is_integer and len(index.shape) == 1, "the index must be a vector of integers")
        fixed(self, self.target, 0)
        count = fixed(self, self.index, 0)
        self.require(rows.shape == (count, *target.shape[1:]), "needs one row of the target for each index")
        self.require(rows.dtype is target.dtype, "the dtypes differ: cast one")
        self.require(target.dtype is not DType.BOOL or self.kind in ("max", "min"), "needs numbers")
        return TensorType(target.shape, target.dtype)

    def indices(self) -> Mapping[Value, int]:
        return {self.index: self.type.capacity[0]}

    def parts(self) -> tuple[Value]:
        """Each update is compared with those of its piece, and writes what its place holds after them all."""
        (places, *row), count = self.type.capacity, self.index.type.size
        at_once = min(places, count) * count * prod(row) <= MOST_AT_ONCE
        step = max(1, count if at_once else isqrt(PIECE // prod(row)))
        written = self.target
        for start in range(0, count, step):
            index, rows = (_between(x, start, min(start + step, count)) for x in (self.index, self.rows))
            written = Scatter(written, index, self._paired(Gather(written, index), self._totals(index, rows)))
        return (written,)

    def _totals(self, index: Value, rows: Value) -> Value:
        """For each update, all those to its place, combined."""
        places, row, count, dtype = self.type.capacity[0], self.type.shape[1:], index.type.size, self.type.dtype
        wide = DType.I64 if index.type.dtype is DType.I64 else DType.I32
        targets = cast(numbers(places) if places < count else index, wide)
        same = Equal(Reshape(targets, (targets.type.size, 1)), cast(index, wide))
        terms: Value = Where(Reshape(same, (*same.type.shape, *(1 for _ in row))), *alike(rows, self._neutral))
        if self.kind in ("sum", "prod") and dtype.is_float and dtype.itemsize < DType.F32.itemsize:
            terms = cast(terms, DType.F32)
        if count > 1:
            terms = _multiplied(terms) if self.kind == "prod" else Reduce(terms, self.kind, 1)
        totals = cast(Reshape(terms, (targets.type.size, *row)), dtype)
        return Gather(totals, index) if places < count else totals

    def _paired(self, a: Value, b: Value) -> Value:
        if self.type.dtype is DType.BOOL:
            return Or(a, b) if self.kind == "max" else And(a, b)
        return _PAIRS[self.kind](a, b)

    @property
    def _neutral(self) -> float:
        """What changes no result when it is combined with it."""
        dtype = self.type.dtype
        if self.kind in ("sum", "prod") or dtype is DType.BOOL:
            return int(self.kind in ("prod", "min"))
        if dtype.is_float:
            end = inf if dtype.floats.infinity else dtype.largest
            return -end if self.kind == "max" else end
        return int(np.iinfo(dtype.numpy).min if self.kind == "max" else np.iinfo(dtype.numpy).max)

    def reference(self, operands: Sequence[Array], rows: int) -> Array:
        return _combined(self.kind, *operands)

    def emulate(self, unit: Unit, operands: Sequence[Array]) -> Array:
        """Each place's terms are combined in pairs, and those results in pairs."""
        if not self.type.dtype.is_float:
            return self.evaluate(operands)[0]
        target, index, rows = operands
        place = np.concatenate([np.arange(len(target)), index])
        order = np.argsort(place, kind="stable")
        place, terms = place[order], np.concatenate([target, rows], dtype=np.float64)[order]
        rank = np.arange(len(place)) - np.searchsorted(place, place)
        while len(odd := np.flatnonzero(rank % 2)):
            terms[odd - 1] = unit.accumulator(_UFUNCS[self.kind](terms[odd - 1], terms[odd]))
            terms, rank = np.delete(terms, odd, 0), np.delete(rank, odd) // 2
        return terms

    def bound(self, unit: Unit, value: Array, operands: Sequence[Ball]) -> Ball:
        if not self.type.dtype.is_float:
            return Ball(value)
        (target, index, rows), to = operands, unit.accumulator
        terms = 1 + int(np.bincount(index.value).max(initial=0))
        if self.kind in ("max", "min"):
            return stored(Ball.around(value, _combined("max", target.reaches, index.value, rows.reaches)), to)
        magnitude = _combined(self.kind, target.size, index.value, rows.size)
        if self.kind == "sum":
            carried = _combined("sum", target.reaches, index.value, rows.reaches)
            start = Ball.around(value, carried).overflowing(np.isinf(value) & np.isinf(carried))
            return summed(start, magnitude, to, terms, steps=1, underflows=2 * terms)
        # In some order the factors above 1 all come first, and may overflow; or last, and magnify an underflow.
        first, rest = (np.where(np.isfinite(x.value), np.maximum(x.size, 1), 1) for x in (target, rows))
        slip = growth(to, terms)
        peak = _combined("prod", first, index.value, rest) * (1 + slip)
        ball = Ball.around(value, magnitude * (1 + slip) - np.abs(value) + terms * to.tiny * peak)
        return replace(ball.freed(peak > to.dtype.largest), held=to.dtype)

    def work(self, run: Run) -> Counts:
        return Counts(run.size(self.rows))


def _combined(kind: Combine, target: Array, index: Array, rows: Array) -> Array:
    result = np.array(target)
    _UFUNCS[kind].at(result, index, rows)
    return result


def _between(x: Value, start: int, stop: int) -> Value:
    return x if stop - start == x.type.shape[0] else Slice(x, 0, start, stop)


def _multiplied(x: Value) -> Value:
    """The product along axis 1, by halves."""
    while half := (size := x.type.capacity[1]) // 2:
        pairs = Slice(x, 1, 0, half) * Slice(x, 1, half, 2 * half)
        x = Concat((pairs, Slice(x, 1, 2 * half, size)), 1) if size % 2 else pairs
    return x
