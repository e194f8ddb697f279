"""Sums and products of two values, functions of one, comparisons, and floats that are made from integers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import ceil, floor, isclose

import numpy as np

from numerics import Array, DType
from registry import ops
from registry.idioms import integer
from registry.idioms.integer import Codes, Grid
from registry.ir import Node, Value, named
from registry.ops import Op
from registry.ops.elementwise import alike, cast
from registry.ops.fixed_point import clamped
from registry.rewrites.matching import ByElement, cone
from shims.planner.prepare.integer.grids import reals
from shims.planner.prepare.integer.groups import MOST_OPS, Group, Groups, Read, is_from_integers
from shims.planner.prepare.integer.patterns.matmuls import biased
from shims.planner.prepare.integer.patterns.selections import epilogue

WHOLE_NUMBERS = Grid(1.0, 0, DType.I32)
TRUTH = Grid(1.0, 0, DType.I8)


def arithmetic(op: Op, m: Groups) -> Group | None:
    if not isinstance(op, ops.Add | ops.Sub | ops.Mul | ops.Div) or (isinstance(op, ops.Div) and op.b in m.varying):
        return None

    def build(to: Grid) -> Codes:
        if isinstance(op, ops.Mul | ops.Div):
            factor = op.b if isinstance(op, ops.Mul) else 1 / op.b
            return integer.mul(m.operand(op.a), m.operand(factor), to, m.unit)
        grids = [to, *(m.codes[x].grid for x in op.operands if x in m.codes)]
        saturates = sum(grid.scale * 2 ** (8 * grid.dtype.itemsize) for grid in grids)  # as a mask would, or any larger
        a, b = (m.operand(x, most=saturates) for x in op.operands)
        return (integer.add if isinstance(op, ops.Add) else integer.sub)(a, b, to, m.unit)

    return m.computing([op], [Read(op, 0), Read(op, 1)], build)


def function(op: Op, m: Groups) -> Group | None:
    """Elementwise ops on one value and on numbers, however many, are one table."""
    is_step = partial(_is_step, m)
    steps = list(filter(None, map(ops.as_op, cone(op, m.g, is_step, MOST_OPS)))) if is_step(op) else []
    for members in (steps[first:] for first in range(len(steps))):
        outside = (Read(step, n) for step in members for n, x in enumerate(step.operands) if x not in members)
        reads = [read for read in outside if read.value in m.varying]
        source = reads[0].value
        of_one_value = source.type.dtype.is_float and all(read.value is source for read in reads)
        if of_one_value and (len(members) == 1 or not _ends_rescale(members[0], m)):
            return _table(members, reads, m)
    return None


def _is_step(m: Groups, node: Node) -> bool:
    if not isinstance(node, ByElement) or isinstance(node, ops.Affine) or is_from_integers(node):
        return False
    return node in m.varying and all(
        x.type.shape == node.type.shape if x in m.varying else m.g.number(x) is not None for x in node.operands
    )


def _ends_rescale(op: Op, m: Groups) -> bool:
    """Whether the ops before it do it for nothing, which leaves the table a closer range."""
    return op.operands[0] not in m.g.shared and bool(biased(op, m) or epilogue(op, m))


def _table(steps: Sequence[Op], reads: Sequence[Read], m: Groups) -> Group:
    source = reads[0].value

    def applied(x: Array) -> Array:
        known: dict[Node, Array] = {source: x}
        for step in steps:
            operands = [known[x] if x in known else reals(x).ravel()[0] for x in step.operands]
            with np.errstate(all="ignore"):
                known[step] = step.reference(operands, 1)  # type: ignore[assignment]
        return np.asarray(known[steps[-1]], np.float64)

    return m.computing(steps[::-1], reads, lambda to: integer.lookup(m.codes[source], applied, to, m.unit))


def comparison(op: Op, m: Groups) -> Group | None:
    """It has no use for the grid that it is given. A table serves only a test that takes several ops."""
    if op.type.dtype is not DType.BOOL:
        return None
    table = None if isinstance(op, ops.Equal) else function(op, m)
    if table and (len(table.ops) > 1 or not isinstance(op, ops.Less)):

        def looked_up(_: Grid) -> Value:
            with named(op.name):
                return cast(table.build(TRUTH), DType.BOOL)

        return replace(table, build=looked_up)

    def compared(_: Grid) -> Value:
        with named(op.name):
            return op.reading(_comparable(op, m))

    reads = tuple(Read(op, n) for n, x in enumerate(op.operands) if x in m.varying)
    return Group((op,), reads, compared) if isinstance(op, ops.Less | ops.Equal) else None


def _comparable(op: Op, m: Groups) -> Sequence[Value]:
    """Its operands as integers on one grid."""
    for side, x in enumerate(op.operands):
        if (number := m.g.number(op.operands[1 - side])) is not None and x.type.shape == op.type.shape:
            pair = alike(m.codes[x].steps(), _threshold(op, side, number / m.codes[x].grid.scale))
            return pair[::-1] if side else pair
    a, b = map(m.operand, op.operands)
    common = a.grid if a.grid == b.grid else Grid(min(a.grid.scale, b.grid.scale), 0, DType.I32)
    return [integer.requantize(x, common, m.unit).value for x in (a, b)]


def _threshold(op: Op, side: int, steps: float) -> int:
    """What the codes on this side are compared with, for a number of so many steps. It equals the code it would get."""
    steps = min(max(-(2**24), steps), 2**24)
    if isinstance(op, ops.Equal) or isclose(steps, round(steps), rel_tol=2 * DType.F32.unit_roundoff):
        return round(steps)
    return floor(steps) if side else ceil(steps)


def from_integers(op: ops.Cast, m: Groups) -> Group:
    def build(to: Grid) -> Codes:
        x = clamped(op.x, -(2**31), 2**31 - 1) if op.x.type.dtype is DType.I64 else op.x
        return integer.requantize(Codes(cast(x, DType.I32), WHOLE_NUMBERS), to, m.unit)

    return m.computing([op], [], build)
