"""Ops that combine many elements: sums, means, pools, norms and softmax."""

from dataclasses import replace
from functools import reduce
from math import inf

import numpy as np

from numerics import DType
from registry import ops
from registry.idioms import integer
from registry.idioms.integer import Codes, Grid
from registry.ir import Value
from registry.ops import Op
from registry.ops.elementwise import alike
from registry.rewrites.matching import LARGEST_TABLE
from shims.planner.prepare.integer.grids import MASK_REACH, encoded, mask_grid, reals
from shims.planner.prepare.integer.groups import MOST_OPS, Group, Groups, Read

HIDDEN = -1e4
"""A constant that takes a score's place hides it, if it is no greater than this."""


def total(op: ops.Reduce | ops.Pool, m: Groups) -> Group:
    """Sums or means along one axis after another are taken together."""
    if isinstance(op, ops.Pool):
        return m.computing([op], [Read(op, 0)], lambda to: integer.sum_pool(m.codes[op.x], op.window, to, m.unit))
    chain = [op]
    while isinstance(x := chain[-1].x, ops.Reduce) and x.kind == op.kind and x not in m.g.shared:
        chain.append(x)
    idiom, axes = integer.reduce_sum if op.kind == "sum" else integer.reduce_mean, sorted({each.axis for each in chain})
    return m.computing(chain, [Read(chain[-1], 0)], lambda to: idiom(m.codes[x], axes, to, m.unit))


def average(op: Op, m: Groups) -> Group | None:
    """A pool's sums, over the number of places in each window that are not padding."""
    match op:
        case ops.Mul(ops.Pool(x, "sum", window) as pool, share) if pool not in m.g.shared and pool.type == op.type:
            counts = reduce(np.multiply.outer, window.counts(x.type.capacity[1:-1]))[..., None]
            shares = m.g.values(share, LARGEST_TABLE)
            if shares is not None and np.allclose(shares * counts, 1, rtol=4 * DType.F32.unit_roundoff, atol=0):
                return m.computing(
                    [op, pool], [Read(pool, 0)], lambda to: integer.average_pool(m.codes[x], window, to, m.unit)
                )
    return None


def norm(op: ops.LayerNorm | ops.RmsNorm, m: Groups) -> Group | None:
    def build(to: Grid) -> Codes:
        if isinstance(op, ops.RmsNorm):
            return integer.rms_norm(m.codes[op.x], reals(op.gain), op.eps, to, m.unit)
        return integer.layer_norm(m.codes[op.x], reals(op.gain), reals(op.bias), op.eps, to, m.unit)

    return m.computing([op], [Read(op, 0)], build) if m.varying.isdisjoint(op.operands[1:]) else None


def softmax(op: ops.Softmax, m: Groups, guard: tuple[Op, ...] = ()) -> Group:
    """It takes in the masks on its scores, so that no grid has to span both.

    The ops of a `guard` make zeros of the rows that are wholly hidden.
    """
    members: list[Op] = [*guard, op]
    scores, mask = Read(op, 0), None
    conditions: list[tuple[Value, bool]] = []  # each with the value for which a score is kept
    while len(members) < MOST_OPS and not m.g.leaves(x := scores.value) and set(m.g.users(x)) <= set(members):
        if isinstance(x, ops.Where) and (side := _unhidden(x, m)):
            conditions.append((x.condition, side == 1))
            scores = Read(x, side)
        elif isinstance(x, ops.Add) and not mask and (side := _unmasked(x, m)) is not None:
            scores, mask = Read(x, side), Read(x, 1 - side, "mask")
        else:
            break
        members.append(x)

    def build(to: Grid) -> Codes:
        kept = [condition if holds else ops.Not(condition) for condition, holds in conditions]
        codes, added = m.codes[scores.value], mask and _mask_codes(mask.value, m)
        if added and (lowest := added.grid.decode(added.grid.limits[0])) <= -MASK_REACH:
            too_wide_to_hide = np.ptp(codes.grid.decode(codes.grid.limits)) > -lowest / 2
            if guard or too_wide_to_hide:
                kept.append(ops.Less(*alike(added.grid.limits[0], added.value)))
        keep = reduce(ops.And, kept) if kept else None
        return integer.softmax(codes, op.axis, to, m.unit, keep, added)

    return replace(m.computing([op], filter(None, [scores, mask]), build), ops=tuple(members))


def guarded_softmax(op: Op, m: Groups) -> Group | None:
    """where(max(scores) == -inf, 0, softmax(scores)), as in the decomposition of SDPA"""
    match op:
        case ops.Where(ops.Equal(ops.Reduce(x, "max", axis) as largest, lowest) as hidden, zero, ops.Softmax() as y):
            guards = (x, axis) == (y.x, y.axis) and (m.g.number(lowest), m.g.number(zero)) == (-inf, 0)
            if guards and m.g.shared.isdisjoint([largest, hidden, y]):
                return softmax(y, m, (op, hidden, largest))
    return None


def _mask_codes(mask: Value, m: Groups) -> Codes:
    if mask in m.codes:
        return m.codes[mask]
    elements = m.g.values(mask, LARGEST_TABLE)
    grid = mask_grid(() if elements is None else elements)
    return Codes(encoded(mask, grid), grid)


def _unhidden(op: ops.Where, m: Groups) -> int | None:
    """Which operand holds the scores, if the other hides them."""
    for side, other in (1, op.b), (2, op.a):
        number, scores = m.g.number(other), op.operands[side]
        if number is not None and number <= HIDDEN and scores.type == op.type and scores in m.varying:
            return side
    return None


def _unmasked(op: ops.Add, m: Groups) -> int | None:
    """Which operand holds the scores, if the other is a mask: it comes from no matmul, and is the lesser of the two."""
    ranks = [(x in m.varying, x in m.after_matmul, x.type.size) for x in op.operands]
    side = ranks.index(max(ranks))
    is_mask = ranks[0] != ranks[1] and op.operands[1 - side] not in m.after_matmul
    return side if is_mask and op.operands[side].type == op.type else None
