"""Ops that need no rounding of their own. They hand their grid on to the ops before them."""

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import TypeAlias

from registry import ops
from registry.idioms.integer import Grid
from registry.ir import Value, named
from registry.ops import Op
from registry.rewrites.matching import as_scaled
from shims.planner.prepare.integer.groups import Group, Groups

Selection: TypeAlias = (
    ops.Move | ops.Gather | ops.Scatter | ops.Where | ops.Maximum | ops.Minimum | ops.Cast | ops.Reduce | ops.Pool
)
"""Of the last two, those that take an extreme."""


def selection(op: Op, m: Groups) -> Group | None:
    """Each element of the result is an element of an operand, so the op works on codes as it is."""
    if not isinstance(op, Selection):
        return None
    inner = {n: m.inner(op, n) for n, x in enumerate(op.operands) if x.type.dtype.is_float}

    def build(to: Grid) -> Value:
        with named(op.name):
            operands = [inner[n].build(to) if n in inner else x for n, x in enumerate(op.operands)]
            return operands[0] if isinstance(op, ops.Cast) else op.reading(operands)

    members = (op, *(member for group in inner.values() for member in group.ops))
    reads = tuple(read for group in inner.values() for read in group.reads)
    return Group(members, reads, build, all(group.selects for group in inner.values()))


def epilogue(op: Op, m: Groups) -> Group | None:
    """A ReLU or a clip becomes the clamp of the rescale before it, and a positive factor part of its multiplier."""
    if limits := _limits(op, m):
        return _after(op, m, lambda to: to.clamped(*limits), selects=0 in limits)
    if scaled := as_scaled(op, m.g):
        return _after(op, m, lambda to: replace(to, scale=to.scale / scaled[1]))
    return None


def quantize(op: ops.QuantizeLinear, m: Groups) -> Group | None:
    """It has a grid of its own."""
    grid = m.grid_of(op)
    return _after(op, m, lambda _: grid) if grid else None


def _limits(op: Op, m: Groups) -> tuple[float, float] | None:
    match op:
        case ops.Activate(kind="relu"):
            return 0, inf
        case ops.Maximum(x, low) if x.type == op.type and (number := m.g.number(low)) is not None:
            return number, inf
        case ops.Minimum(x, high) if x.type == op.type and (number := m.g.number(high)) is not None:
            return -inf, number
    return None


def _after(op: Op, m: Groups, grid: Callable[[Grid], Grid], selects: bool = False) -> Group:
    """The op is done by giving its operand another grid."""
    inner = m.inner(op, 0)

    def build(to: Grid) -> Value:
        with named(op.name):
            return inner.build(grid(to))

    return Group((op, *inner.ops), inner.reads, build, selects and inner.selects)
