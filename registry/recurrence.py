"""What the recurrent ops mean, a row at a time."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from numerics.dtypes import Array
from registry import ops


def recurrence(op: ops.Recurrent, operands: Sequence[Array]) -> tuple[Array, Array]:
    return convolved(*operands) if isinstance(op, ops.CausalConv) else _delta(*operands)


def runs(state: Array, sequences: Array, positions: Array) -> Iterator[tuple[int, range, Array]]:
    """Each stretch of neighbouring rows that continue one sequence: its number, its rows, and the state before them.

    A chip may hold that state in its accumulator until the stretch ends.
    """
    starts = np.flatnonzero((np.diff(sequences, prepend=-1) != 0) | (positions == 0))
    for first, stop in pairwise([*starts, len(sequences)]):
        held = state[sequences[first]]
        yield sequences[first], range(first, stop), held if positions[first] else np.zeros_like(held)


def by_head(x: Array, heads: int) -> Array:
    """[rows, groups, d] as a column for each head, [rows, heads, d, 1]."""
    return np.repeat(x, heads // x.shape[1], axis=1)[..., None]


def convolved(state: Array, sequences: Array, positions: Array, x: Array, taps: Array) -> tuple[Array, Array]:
    out, state = np.empty(x.shape), state.copy()
    for sequence, rows, past in runs(state, sequences, positions):
        line = np.concatenate([past, x[rows]])
        out[rows] = sum(tap * line[lag : lag + len(rows)] for lag, tap in enumerate(taps))
        state[sequence] = line[len(rows) :]
    return out, state


def delta_step(held: Array, key: Array, value: Array, decay: Array, rate: Array) -> Array:
    """The state [heads, d, e] after one row, whose keys are columns."""
    faded = held * decay[:, None, None]
    return np.asarray(faded + key * (rate[:, None] * (value - (key * faded).sum(1)))[:, None])


def _delta(
    state: Array, sequences: Array, positions: Array, q: Array, k: Array, v: Array, log_decay: Array, rate: Array
) -> tuple[Array, Array]:
    out, state = np.empty(v.shape), state.copy()
    q, k = by_head(q, v.shape[1]), by_head(k, v.shape[1])
    for sequence, rows, held in runs(state, sequences, positions):
        for r in rows:
            held = delta_step(held, k[r], v[r], np.exp(log_decay[r]), rate[r])
            out[r] = (q[r] * held).sum(1)
        state[sequence] = held
    return out, state
