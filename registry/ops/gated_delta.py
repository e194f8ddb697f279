"""The gated delta rule, a linear attention whose state is a matrix for each head."""

import math
from collections.abc import Sequence

import numpy as np

from numerics import Array, Rounding
from numerics.arithmetic import total
from numerics.bounds import Ball, approximated, growth, monotone, rounded
from registry.ir import ClassId, TensorType, Value
from registry.ir.op import fixed
from registry.ir.unit import Counts, Run, Unit
from registry.ops.elementwise import And, Equal, Not, Where, alike, cast
from registry.ops.functions import Exp
from registry.ops.matmul import MatMul
from registry.ops.moves import Broadcast, Gather, Reshape, Transpose
from registry.ops.recurrent import Recurring, stretches, table
from registry.ops.reductions import Reduce


class GatedDelta(Recurring):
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

    cls = ClassId.GATED_DELTA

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

    def reference(self, operands: Sequence[Array], rows: int) -> tuple[Array, Array]:
        state, sequences, positions, q, k, v, log_decay, rate = operands
        out, state = np.empty(v.shape), state.copy()
        q, k = _columns(q, v.shape[1]), _columns(k, v.shape[1])
        for sequence, stretch, held in stretches(state, sequences, positions):
            for r in stretch:
                held = _step(held, k[r], v[r], np.exp(log_decay[r]), rate[r])
                out[r] = (q[r] * held).sum(1)
            state[sequence] = held
        return out, state

    def _emulate_row(self, unit: Unit, held: Array, given: Sequence[Array], row: int) -> tuple[Array, Array]:
        to = unit.accumulator
        query, key, value, log_decay, rate = (x[row] for x in given)
        query, key = (_columns(x[None], len(value))[0] for x in (query, key))
        faded = to(held * unit.apply("exp", np.exp, log_decay)[:, None, None])
        correction = to(rate[:, None, None] * to(value[:, None] - total(to(key * faded), 1, to)))
        held = to(faded + to(key * correction))
        return total(to(query * held), 1, to)[:, 0], held

    def _bound_rows(
        self, unit: Unit, values: Sequence[Array], operands: Sequence[Ball], storing: Sequence[Rounding]
    ) -> tuple[Ball, Ball]:
        """The error in a column of the state is measured by its length.

        A row multiplies it by decay * (I - rate * outer(key, key)), which with a unit key and a rate up to 2 lengthens
        nothing. Errors taken element by element would instead grow at every row.
        """
        past, sequences, positions, queries, keys, inputs, log_decay, rate = operands
        to = unit.accumulator
        _, heads, width, _ = past.value.shape
        decay = rounded(approximated(monotone(np.exp(log_decay.value), np.exp, log_decay), unit.error_of("exp")), to)
        columns = _columns(keys.value, heads)
        # Each of these holds the exact magnitude, and then the largest that the chip may have.
        q, k = (np.cumsum([_length(_columns(y, heads)) for y in (x.value, x.reaches)], 0) for x in (queries, keys))
        v, a, b = (np.stack([np.abs(x.value), x.size]) for x in (inputs, decay, rate))
        a, b = a[..., None], b[..., None]
        stretch = a[0] * np.maximum(1, np.abs(1 - rate.value[..., None] * k[0] ** 2))
        floor = 2 * (width + 2) * math.sqrt(width) * to.tiny

        state, errors, radius = past.value.copy(), _length(past.reaches), np.zeros(inputs.value.shape)
        for sequence, rows, held in stretches(state, sequences.value, positions.value):
            error = errors[sequence] if positions.value[rows[0]] else np.zeros_like(errors[sequence])
            for r in rows:
                size = _length(held) + error
                # Every term's magnitude, with the exact operands and with the largest that the chip may hold.
                exact, most = a[:, r] * size * (1 + b[:, r] * k[:, r] ** 2) + b[:, r] * k[:, r] * v[:, r]
                gain = (1 + a[1, r]) * (1 + b[1, r]) * (1 + k[1, r])
                # Seven roundings: the decay, a product, the difference, the rate, the key, the sum, and one to spare
                # for a chip that multiplies the rate into both sides of the difference.
                error = stretch[r] * error + (most - exact) + growth(to, 7, width) * most + floor * gain
                error = _unless_over(error, (size * (1 + k[1, r]) + v[1, r]) * gain, to)
                held = _step(held, columns[r], inputs.value[r], decay.value[r], rate.value[r])
                size = _length(held) + error
                slip = q[0, r] * error + (q[1, r] - q[0, r] + growth(to, 1, width) * q[1, r]) * size + floor
                radius[r] = _unless_over(slip, q[1, r] * size, to)
            for kept in storing:
                if not kept.keeps(to.dtype):
                    size = _length(held) + error
                    error = _unless_over(error + growth(kept, 1) * size + math.sqrt(width) * kept.tiny, size, kept)
            state[sequence], errors[sequence] = held, error
        return Ball.around(values[0], radius), Ball.around(values[1], errors[:, :, None])

    def work(self, run: Run) -> Counts:
        """For each element of the state: a fading, and three multiply-adds."""
        return self._counts(run, 7 * run.size(self.values) * self.keys.type.capacity[2])


def _columns(x: Array, heads: int) -> Array:
    """[rows, groups, d] as a column for each head, [rows, heads, d, 1]."""
    return np.repeat(x, heads // x.shape[1], axis=1)[..., None]


def _step(held: Array, key: Array, value: Array, decay: Array, rate: Array) -> Array:
    """The state [heads, d, e] after one row, whose keys are columns."""
    faded = held * decay[:, None, None]
    return np.asarray(faded + key * (rate[:, None] * (value - (key * faded).sum(1)))[:, None])


def _length(columns: Array) -> Array:
    return np.asarray(np.hypot.reduce(columns, axis=-2, initial=0))


def _unless_over(error: Array, peak: Array, to: Rounding) -> Array:
    return np.where(peak + error <= to.dtype.largest, error, np.inf)


def _inverse(identity: Value, lower: Value, place: Value) -> Value:
    """Of identity + lower, by joining diagonal blocks in pairs. A series in powers of `lower` would cancel badly."""
    rows, most = place.type.shape[0], place.type.capacity[0]
    inverse, joined = identity, Equal(Reshape(place, (rows, 1)), place)
    for level in range(1, (most - 1).bit_length() + 1):
        block = Gather(table(np.arange(most, dtype=np.int32) >> level), place)
        together = Equal(Reshape(block, (rows, 1)), block)
        corners = _only(And(together, Not(joined)), lower)
        inverse, joined = inverse - _times(_times(inverse, corners), inverse), together
    return inverse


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
