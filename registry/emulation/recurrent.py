"""Recurrent ops, rounded at every step. A state is stored when a stretch of its sequence's rows ends."""

from collections.abc import Callable, Sequence

import numpy as np

from numerics.arithmetic import approximate, total
from numerics.contract import Approximation, Arithmetic
from numerics.dtypes import Array
from numerics.rounding import Rounding
from registry import ops
from registry.recurrence import by_head, runs


def recurrent(
    op: ops.Recurrent, operands: Sequence[Array], arithmetic: Arithmetic, kept: Callable[[Array], Array]
) -> tuple[Array, Array]:
    to = Rounding.of(arithmetic, arithmetic.accumulator)
    state, sequences, positions, *given = operands
    state = np.array(state, np.float64)
    given = [np.asarray(x, np.float64) for x in given]
    outputs = []
    for sequence, rows, held in runs(state, sequences, positions):
        held = to(held)
        for r in rows:
            if isinstance(op, ops.CausalConv):
                out, held = _convolved(held, given[0][r], given[1], to)
            else:
                out, held = _delta(held, [x[r] for x in given], to, arithmetic.functions.get("exp", Approximation()))
            outputs.append(out)
        state[sequence] = kept(held)
    return np.array(outputs, np.float64).reshape(op.types[0].at(len(sequences))), state


def _convolved(past: Array, x: Array, taps: Array, to: Rounding) -> tuple[Array, Array]:
    window = np.concatenate([past, x[None]])
    return total(to(window * taps), 0, to)[0], window[1:]


def _delta(held: Array, row: Sequence[Array], to: Rounding, exp: Approximation) -> tuple[Array, Array]:
    query, key, value, log_decay, rate = row
    query, key = (by_head(x[None], len(value))[0] for x in (query, key))
    faded = to(held * to(approximate(np.exp(log_decay), log_decay, exp))[:, None, None])
    correction = to(rate[:, None, None] * to(value[:, None] - total(to(key * faded), 1, to)))
    held = to(faded + to(key * correction))
    return total(to(query * held), 1, to)[:, 0], held
