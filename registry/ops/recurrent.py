"""Ops that carry a state from each row of a sequence to the next."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from numerics.dtypes import Array, DType
from numerics.tensor import Tensor
from registry.ir.classes import ClassId
from registry.ir.node import Constant, Value
from registry.ir.types import TensorType
from registry.ops.base import Broadcast, Concat, Gather, MatMul, Reduce, Reshape, Scatter, Slice, Transpose, fixed
from registry.ops.composite import Decomposable
from registry.ops.elementwise import And, Equal, Exp, Less, Not, Where, alike, cast, scalar


class _Recurrent(Decomposable):
    """Gives each row's output, and `state` with state[sequences[r]] carried past each row r.

    The rows of one sequence must come in order, at consecutive positions; those of others may lie between them. A row
    at position 0 starts its sequence from zeros, whatever the state held. The state keeps its own float type.
    """

    state: Value
    sequences: Value
    positions: Value

    def overwrites(self) -> Mapping[int, int]:
        return {1: 0}

    def indices(self) -> Mapping[Value, int]:
        return {self.sequences: self.state.type.capacity[0]}

    def giving(self, out: TensorType, *carried: int) -> tuple[TensorType, TensorType]:
        state = self.state.type
        self.require(fixed(self, self.state, 0) > 0, "the state must hold a sequence")
        self.require(state.shape[1:] == carried and state.dtype.is_float, f"each state must be {list(carried)} floats")
        for index in self.sequences.type, self.positions.type:
            by_row = index.shape == out.shape[:1] and index.dtype is DType.I32
            self.require(by_row, "sequences and positions must be i32[rows]")
        return out, TensorType(state.shape, state.dtype)

    def _members(self) -> Value:
        """[sequences, rows]: whether the row is of the sequence."""
        return Transpose(Gather(_table(np.eye(self.state.type.capacity[0], dtype=bool)), self.sequences), (1, 0))

    def _order(self) -> tuple[Value, Value, Value]:
        """[r, s]: whether s is before r in its sequence; and whether it is up to r. Then [r]: how many are before."""
        rows = self.sequences.type.shape[0]
        same = Equal(Reshape(self.sequences, (rows, 1)), self.sequences)
        own = Reshape(self.positions, (rows, 1))
        before, up_to = And(same, Less(self.positions, own)), And(same, Not(Less(own, self.positions)))
        return before, up_to, Reshape(Reduce(cast(before, DType.I32), "sum", 1), (rows,))

    def _past(self) -> Value:
        """The states that the rows start from."""
        starts = Reduce(And(self._members(), Equal(*alike(self.positions, 0))), "max", 1)
        sequences, *carried = self.state.type.shape
        fresh = Reshape(starts, (sequences, *(1 for _ in carried)))
        return Where(fresh, *alike(0, cast(self.state, self.types[0].dtype)))


class CausalConv(_Recurrent):
    """Each channel of x[rows, channels] by its own taps[n, channels], the last of which meets the row itself.

    A sequence's state is its latest n - 1 rows.
    """

    x: Value
    taps: Value

    @property
    def cls(self) -> ClassId:
        return ClassId.CAUSAL_CONV

    def infer(self) -> tuple[TensorType, TensorType]:
        taps, channels = fixed(self, self.taps, 0), fixed(self, self.x, 1)
        agree = self.x.type.shape[1:] == self.taps.type.shape[1:] == (channels,)
        self.require(agree and taps > 0, "needs x[rows, channels] and taps[n, channels], with n at least 1")
        return self.giving(self.like(self.x, self.taps), taps - 1, channels)

    def parts(self) -> tuple[Value, Value]:
        """Each sequence's past and its new rows are laid in one line, in which a row's window is gathered."""
        rows, dtype = self.x.type.shape[0], self.x.type.dtype
        if rows == 0:
            return self.x, self.state
        count, past, channels = self.state.type.capacity
        most = self.x.type.capacity[0]
        room = Broadcast(scalar(0, dtype), (count, most, channels))
        lines = Reshape(Concat((self._past(), room), 1), (count * (past + most), channels))
        first = self.sequences * (past + most) + self._order()[2]
        spans = Reshape(first, (rows, 1)) + _table(np.arange(past + 1, dtype=np.int32))
        windows = Gather(Scatter(lines, first + past, self.x), spans)
        out = Reshape(Reduce(windows * self.taps, "sum", 1), (rows, channels))
        return out, Scatter(self.state, self.sequences, Slice(windows, 1, 1, past + 1))


class GatedDelta(_Recurrent):
    """The gated delta rule. Each head has a state S[d, e], which a row fades, corrects and then reads:

        S = exp(log_decay) * S;    S = S + outer(key, rate * (value - key @ S));    out = query @ S

    Queries and keys are [rows, groups, d], values [rows, heads, e], and log_decay and rate [rows, heads]. Each run of
    heads / groups heads shares its queries and keys.
    """

    queries: Value
    keys: Value
    values: Value
    log_decay: Value
    rate: Value

    @property
    def cls(self) -> ClassId:
        return ClassId.GATED_DELTA

    def infer(self) -> tuple[TensorType, TensorType]:
        q, k, v = self.queries.type.shape, self.keys.type.shape, self.values.type.shape
        self.require(q == k and len(k) == len(v) == 3 and k[0] == v[0], "needs [rows, groups, d] and [rows, heads, e]")
        groups, heads = fixed(self, self.keys, 1), fixed(self, self.values, 1)
        self.require(groups > 0 and heads % groups == 0, "the value heads must be a multiple of the key heads")
        self.require(self.log_decay.type.shape == self.rate.type.shape == v[:2], "needs decays and rates [rows, heads]")
        out = self.like(self.values, self.queries, self.keys, self.log_decay, self.rate)
        return self.giving(out, heads, fixed(self, self.keys, 2), fixed(self, self.values, 2))

    def parts(self) -> tuple[Value, Value]:
        """All rows at once: a row's correction depends linearly on those before it, which is a triangular system."""
        (rows, _, _), dtype = self.values.type.shape, self.values.type.dtype
        if rows == 0:
            return self.values, self.state
        count, heads, _, _ = self.state.type.capacity
        members, past = Reshape(self._members(), (count, 1, rows, 1)), self._past()
        before, up_to, place = self._order()

        def by_head(x: Value) -> Value:
            """[sequences, heads, rows, width], with zeros for the rows of other sequences."""
            groups, width = (*x.type.capacity, 1)[1:3]
            shared = Broadcast(Reshape(x, (rows, groups, 1, width)), (rows, groups, heads // groups, width))
            return _only(members, Transpose(Reshape(shared, (rows, heads, width)), (1, 0, 2)))

        q, k, v, g, rate = map(by_head, (self.queries, self.keys, self.values, self.log_decay, self.rate))
        later = _only(before, g)
        since_start = Exp(_times(cast(up_to, dtype), g))
        between = Exp(_times(cast(up_to, dtype), later))
        faded_keys = _flipped(k) * Exp(Reduce(later, "sum", 2))

        lower = _only(before, rate * between * _times(k, _flipped(k)))
        identity = Reshape(cast(And(up_to, Not(before)), dtype), (1, 1, rows, rows))
        corrections = _times(_inverse(identity, lower, place), rate * (v - since_start * _times(k, past)))
        out = since_start * _times(q, past) + _times(_only(up_to, between * _times(q, _flipped(k))), corrections)
        carried = Exp(Reduce(g, "sum", 2)) * past + _times(faded_keys, corrections)
        return (
            Reshape(Transpose(Reduce(_only(members, out), "sum", 0), (2, 0, 1, 3)), self.values.type.shape),
            Where(Reduce(members, "max", 2), cast(carried, self.state.type.dtype), self.state),
        )


def _inverse(identity: Value, lower: Value, place: Value) -> Value:
    """Of identity + lower, by joining diagonal blocks in pairs. A series in powers of `lower` would cancel badly."""
    rows, most = place.type.shape[0], place.type.capacity[0]
    inverse, joined = identity, Equal(Reshape(place, (rows, 1)), place)
    for level in range(1, (most - 1).bit_length() + 1):
        block = Gather(_table(np.arange(most, dtype=np.int32) >> level), place)
        together = Equal(Reshape(block, (rows, 1)), block)
        corners = _only(And(together, Not(joined)), lower)
        inverse, joined = inverse - _times(_times(inverse, corners), inverse), together
    return inverse


def _table(array: Array) -> Value:
    return Constant(Tensor.of(array))


def _only(where: Value, x: Value) -> Value:
    return Where(where, *alike(x, 0))


def _flipped(x: Value) -> Value:
    return Transpose(x, (0, 1, 3, 2))


def _times(a: Value, b: Value) -> Value:
    """A product by a single row or column is left to the vector ops, since a matrix unit may refuse it."""
    if b.type.shape[2] == 1:
        return a * b
    if b.type.shape[3] == 1:
        return Reduce(a * _flipped(b), "sum", 3)
    return Reduce(_flipped(a) * b, "sum", 2) if a.type.shape[-2] == 1 else MatMul(a, b)


Recurrent: TypeAlias = CausalConv | GatedDelta
