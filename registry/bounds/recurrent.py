"""Errors carried along a sequence by the recurrent ops."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from numerics.bounds import Ball, approximated, growth, monotone, rounded, stored, summed
from numerics.contract import Approximation, Arithmetic
from numerics.dtypes import Array
from numerics.rounding import Rounding
from registry import ops
from registry.recurrence import by_head, convolved, delta_step, recurrence, runs


def recurrent(op: ops.Recurrent, operands: Sequence[Ball], arithmetic: Arithmetic) -> tuple[Ball, Ball]:
    """The outputs in the accumulator, and the state as it is kept. All but the state have been read."""
    to, *storing = (Rounding.of(arithmetic, t) for t in (arithmetic.accumulator, arithmetic.result, op.types[1].dtype))
    out, state = recurrence(op, [x.value for x in operands])
    read = [stored(operands[0], to), *operands[1:]]
    if isinstance(op, ops.CausalConv):
        return _convolved(out, state, read, to, storing)
    radii = _delta(read, to, storing, arithmetic.functions.get("exp", Approximation()))
    return Ball.around(out, radii[0]), Ball.around(state, radii[1])


def _reach(x: Ball) -> Array:
    return np.broadcast_to(x.reach, x.value.shape)


def _convolved(
    out: Array, state: Array, operands: Sequence[Ball], to: Rounding, storing: Sequence[Rounding]
) -> tuple[Ball, Ball]:
    """A row may have passed through the state before a later one reads it."""
    past, sequences, positions, x, taps = operands
    past, x = (reduce(stored, (to, *storing), each) for each in (past, x))
    rows = sequences.value, positions.value
    magnitude, _ = convolved(past.size, *rows, x.size, taps.size)
    by_rows, kept = convolved(_reach(past), *rows, _reach(x), taps.size)
    by_taps, _ = convolved(past.size, *rows, x.size, _reach(taps))
    terms = len(taps.value)
    return summed(Ball.around(out, by_rows + by_taps), magnitude, to, terms, 1, 2 * terms), Ball.around(state, kept)


def _delta(operands: Sequence[Ball], to: Rounding, storing: Sequence[Rounding], exp: Approximation) -> list[Array]:
    """The error in a column of the state is measured by its length.

    A row multiplies it by decay * (I - rate * outer(key, key)), which with a unit key and a rate up to 2 lengthens
    nothing. Errors taken element by element would instead grow at every row.
    """
    past, sequences, positions, queries, keys, values, log_decay, rate = operands
    _, heads, width, _ = past.value.shape
    decay = rounded(approximated(monotone(np.exp(log_decay.value), np.exp, log_decay), exp), to)
    columns = by_head(keys.value, heads)
    q, k = (_length(np.stack([by_head(x.value, heads), by_head(_reach(x), heads)])).cumsum(0) for x in (queries, keys))
    v, a, b = (np.stack([np.abs(x.value), x.size]) for x in (values, decay, rate))
    a, b = a[..., None], b[..., None]
    stretch = a[0] * np.maximum(1, np.abs(1 - rate.value[..., None] * k[0] ** 2))
    floor = 2 * (width + 2) * math.sqrt(width) * to.tiny

    state, errors, radius = past.value.copy(), _length(_reach(past)), np.zeros(values.value.shape)
    for sequence, rows, held in runs(state, sequences.value, positions.value):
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
            held = delta_step(held, columns[r], values.value[r], decay.value[r], rate.value[r])
            size = _length(held) + error
            slip = q[0, r] * error + (q[1, r] - q[0, r] + growth(to, 1, width) * q[1, r]) * size + floor
            radius[r] = _unless_over(slip, q[1, r] * size, to)
        for kept in storing:
            if not kept.keeps(to.dtype):
                size = _length(held) + error
                error = _unless_over(error + growth(kept, 1) * size + math.sqrt(width) * kept.tiny, size, kept)
        state[sequence], errors[sequence] = held, error
    return [radius, errors[:, :, None]]


def _length(columns: Array) -> Array:
    return np.asarray(np.hypot.reduce(columns, axis=-2, initial=0))


def _unless_over(error: Array, peak: Array, to: Rounding) -> Array:
    return np.where(peak + error <= to.dtype.largest, error, np.inf)
