"""Ops that carry a state along each sequence."""

from collections.abc import Callable, Iterator

import numpy as np

from numerics import DType
from registry import ops
from registry.ir import Node, TensorType, Value
from shims.tools.conform.draw import BRIEF, THOROUGH, CaseGenerator, Draw, cases
from shims.tools.conform.generators.movement import STRAYS, Stray, row_indices

WIDEST_HEAD = 131


def convolutions() -> Iterator[CaseGenerator]:
    yield from _with_each_state(_convolution)
    yield cases(BRIEF, _convolution, DType.F32, 3, None, taps=1)


def deltas() -> Iterator[CaseGenerator]:
    return _with_each_state(_delta)


def _with_each_state(build: Callable[[Draw, DType, int, Stray | None], Node]) -> Iterator[CaseGenerator]:
    yield cases(THOROUGH, build, DType.F32, 3, None)
    yield from (cases(BRIEF, build, kept, count, None) for kept, count in ((DType.F32, 1), (DType.BF16, 3)))
    yield from (cases(BRIEF[:1], build, DType.F32, 3, stray) for stray in STRAYS)


def _carried(d: Draw, kept: DType, shape: tuple[int, ...], stray: Stray | None) -> tuple[Value, Value, Value]:
    """The state, and rows whose sequences are interleaved. Those that start afresh have NaN for a state."""
    state, sequences = d.input(shape, kept), row_indices(d, shape[0], stray=stray)
    numbers, positions = d.known[sequences], np.zeros(d.count)
    for number in range(shape[0]):
        first, own = d.among((0, 1, 1000)), numbers == number
        positions[own] = first + np.arange(own.sum())
        if first == 0:
            d.known[state][number] = np.nan
    return state, sequences, d.holding(TensorType((d.rows,), DType.I32), positions)


def _convolution(d: Draw, kept: DType, count: int, stray: Stray | None, taps: int = 4) -> Node:
    channels = d.width()
    carried = _carried(d, kept, (count, taps - 1, channels), stray)
    return ops.CausalConv(*carried, d.input((d.rows, channels)), d.constant((taps, channels)))


def _delta(d: Draw, kept: DType, count: int, stray: Stray | None) -> Node:
    """Keys are of unit length, and decays and rates below 1, or the state would soon overflow."""
    width, columns = min(d.terms(), WIDEST_HEAD), min(d.width(), WIDEST_HEAD)
    carried = _carried(d, kept, (count, 4, width, columns), stray)
    queries, keys = d.input((d.rows, 2, width)), d.input((d.rows, 2, width), values="normal")
    d.known[keys] /= np.linalg.norm(d.known[keys], axis=2, keepdims=True)
    by_head = TensorType((d.rows, 4), DType.F32)
    log_decay, rate = -(10 ** d.random.uniform(-3, 1, (d.count, 4))), d.random.random((d.count, 4))
    values = d.input((d.rows, 4, columns))
    return ops.GatedDelta(*carried, queries, keys, values, d.holding(by_head, log_decay), d.holding(by_head, rate))
