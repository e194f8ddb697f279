"""Errors carried through a matrix product."""

import numpy as np

from numerics.bounds import Ball, largest_code, summed
from numerics.dtypes import Array
from numerics.formats import WeightFormat
from numerics.rounding import Rounding
from registry import ops
from registry.ir.node import Constant, Value

STEPS = 4
"""Roundings of a term: the product, a scale for each operand, and reading a quantized operand back as floats."""


def product(op: ops.Linear | ops.MatMul, value: Array, a: Ball, b: Ball, accumulator: Rounding) -> Ball:
    """`value` is the op's meaning. Block weights may be multiplied as codes, with their scales applied after."""

    def times(left: Array, right: Array) -> Array:
        left, right = np.broadcast_to(left, a.value.shape), np.broadcast_to(right, b.value.shape)
        return np.asarray(left @ (right.T if isinstance(op, ops.Linear) else right))

    carried: Array | float = 0.0
    if a.reach.any():
        carried = times(a.reach, b.size)
    if b.reach.any():
        carried = carried + times(np.abs(a.value), b.reach)
    left, right = op.operands
    magnitude = times(_magnitude(a, left), _magnitude(b, right))
    terms = a.value.shape[-1]
    underflows = 2 * terms * _largest_code(left) * _largest_code(right)
    start = Ball.around(value, carried).overflowing(np.isinf(value))  # an infinity may have met a code of zero
    return summed(start, magnitude, accumulator, terms, STEPS, underflows)


def _magnitude(x: Ball, node: Value) -> Array:
    """A weight that is `scale * code - floor` is two terms, which may be summed apart."""
    size = x.size if x.reach.any() else np.abs(x.value)
    if not isinstance(node, Constant) or not isinstance(format := node.tensor.format, WeightFormat):
        return size
    if not format.quantized or not size.size or format.fields(node.tensor.read(0, 1)).floor is None:
        return size
    fields = format.fields(node.tensor.read(0, node.tensor.rows))
    assert fields.floor is not None and fields.sub_floor is not None
    floors = np.abs(fields.floor.astype(np.float64) * fields.sub_floor).reshape(-1, 1)
    return np.asarray(size.reshape(len(floors), -1) + 2 * floors).reshape(size.shape)


def _largest_code(node: Value) -> int:
    if isinstance(node, Constant) and isinstance(format := node.tensor.format, WeightFormat) and format.quantized:
        return 128 * 32  # the widest sub-scale by its widest code
    return largest_code(node.type.quant)
