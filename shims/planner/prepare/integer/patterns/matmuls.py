"""Matmuls and convolutions, with their bias."""

from dataclasses import replace

import numpy as np

from numerics import Array, DType
from registry import ops
from registry.idioms import integer
from registry.idioms.constants import constant
from registry.idioms.integer import Codes, Grid, Weights
from registry.ir import Node, Value, named
from registry.ops import Op
from registry.ops.elementwise import cast
from registry.rewrites.matching import either_way
from shims.planner.prepare.integer.grids import reals, weights_of
from shims.planner.prepare.integer.groups import Group, Groups, Read


def matmul(op: ops.Linear | ops.Conv | ops.MatMul, m: Groups) -> Group:
    if not isinstance(op, ops.MatMul) and op.weight not in m.varying:
        return _weighted(op, m, None)

    def build(to: Grid) -> Codes:
        a, b = (m.operand(x, DType.I8) for x in op.operands)
        if isinstance(op, ops.Conv):
            return _product(op, m, a, Weights(b.value, np.array(b.grid.scale), b.grid.zero), None, to)
        if isinstance(op, ops.MatMul):
            return integer.matmul(a, b, to, m.unit)
        if len(op.type.shape) == 1:
            a = Codes(ops.Reshape(a.value, (1, *a.value.type.shape)), a.grid)
        product = integer.matmul(a, Codes(ops.Transpose(b.value, (1, 0)), b.grid), to, m.unit)
        return Codes(ops.Reshape(product.value, op.type.shape), product.grid)

    return m.computing([op], [Read(op, 0), Read(op, 1)], build)


def biased(op: Op, m: Groups) -> Group | None:
    """A constant for each output is added to the sums, before they are rescaled."""
    for product, bias in either_way(op, ops.Add):
        if not isinstance(product, ops.Linear | ops.Conv) or product in m.g.shared or product.type != op.type:
            continue
        by_output = bias.type.size in (1, *bias.type.shape[-1:])
        if by_output and m.varying.isdisjoint([product.weight, bias]):
            return _weighted(product, m, bias, op)
    return None


def _weighted(op: ops.Linear | ops.Conv, m: Groups, bias: Value | None, *after: Op) -> Group:
    def operands() -> tuple[Codes, Weights, Array | None]:
        weights = weights_of(op.weight)
        assert weights is not None, "a group is built only if all that it reads has codes"
        added = None if bias is None else np.broadcast_to(reals(bias).ravel(), op.type.capacity[-1:])
        return m.operand(op.x, DType.I8), weights, added

    def unrounded() -> Value:
        x, weights, added = operands()
        with named(op.name):
            sums, scales = integer.sums(x, weights, added, op.window if isinstance(op, ops.Conv) else None)
            scales = cast(scales if isinstance(scales, Node) else constant(scales), op.type.dtype) * x.grid.scale
            return ops.DequantizeLinear(sums, scales, None, op.type.dtype, axis=len(op.type.shape) - 1)

    reads = [Read(op, 0), Read(op, 1, "weight")]
    return replace(m.computing([*after, op], reads, lambda to: _product(op, m, *operands(), to)), unrounded=unrounded)


def _product(op: ops.Linear | ops.Conv, m: Groups, x: Codes, weights: Weights, bias: Array | None, to: Grid) -> Codes:
    if isinstance(op, ops.Conv):
        return integer.conv(x, weights, bias, op.window, to, m.unit)
    return integer.linear(x, weights, bias, to, m.unit)
