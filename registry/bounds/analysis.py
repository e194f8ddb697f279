"""Errors carried through one op, and through its parts if it has any."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np

from numerics.bounds import Ball, quantized, rounded, stored, summed
from numerics.contract import Arithmetic, AttentionNumerics, Contract
from numerics.dtypes import Array, DType
from numerics.errors import ShimsError
from numerics.rounding import Rounding
from registry import ops
from registry.analysis.reference import constant_values, exact, meaning
from registry.bounds.attention import attention, masked_attention
from registry.bounds.custom import declared
from registry.bounds.elementwise import converted, elementwise
from registry.bounds.mixture import expert_product, top_k
from registry.bounds.products import product
from registry.bounds.recurrent import recurrent
from registry.ir.node import Constant, Node, walk
from registry.ir.types import TensorType
from registry.ops import Op, as_op
from registry.ops.custom import CustomParts


def bounds(op: Op, operands: Sequence[Array], rows: int, contract: Contract) -> tuple[Array, ...]:
    """For each result and element, how far a conforming chip may lie from `meaning(op, operands, rows)`.

    It is infinite where the chip's types may overflow.
    """
    return tuple(np.broadcast_to(ball.reach, ball.value.shape) for ball in analyse(op, operands, rows, contract))


def analyse(op: Op, operands: Sequence[Array], rows: int, contract: Contract) -> tuple[Ball, ...]:
    """The meaning of each result, with its bound."""
    tiles = contract.attention if isinstance(op, ops.PrefillAttention | ops.ExpandedAttention) else None
    analysis = _Analysis(contract.arithmetic(op.cls), tiles, rows)
    with np.errstate(all="ignore"):
        if isinstance(op, ops.Gather):  # only the rows that are read, since the table may be a whole embedding
            taken = analysis.read(Ball(meaning(op, operands, rows)[0]), op.table.type)
            return (analysis.written(taken, op.type),)
        given = [_given(np.asarray(array), x.type) for array, x in zip(operands, op.operands, strict=True)]
        results = analysis.results(op, given)
        slack = contract.fused_slack if isinstance(op, ops.Fused | ops.Composite | ops.Recurrent) else 1
        return results if slack == 1 else tuple(replace(ball, radius=ball.radius * slack) for ball in results)


def _given(array: Array, type: TensorType) -> Ball:
    held = DType.of(array.dtype)
    return Ball(exact(array, type.dtype), held=held if held.is_float else None)


def _through(
    op: ops.Composite | ops.Fused | CustomParts,
    operands: Sequence[Ball],
    step: Callable[[ops.Base | ops.Composite, Sequence[Ball]], Ball],
    constant: Callable[[Ball], Ball] = lambda ball: ball,
) -> tuple[Ball, ...]:
    parts = op.parts()
    balls: dict[Node, Ball] = dict(zip(op.operands, operands, strict=True))
    for node in walk(parts, stop=balls):
        if isinstance(node, Constant):
            balls[node] = constant(_given(constant_values(node), node.type))
        elif isinstance(part := as_op(node), ops.Fused | CustomParts):
            inner = _through(part, [balls[x] for x in part.operands], step, constant)
            balls.update(zip(part.results, inner, strict=True))
        elif isinstance(part, ops.Recurrent | ops.Custom):
            raise ShimsError(f"{op.mnemonic} has no bound: errors cannot be carried through its part {part.mnemonic}")
        elif part is not None:
            balls[node] = step(part, [balls[x] for x in part.operands])
    return tuple(balls[part] for part in parts)


@dataclass(frozen=True)
class _Analysis:
    arithmetic: Arithmetic
    tiles: AttentionNumerics | None
    rows: int

    def to(self, dtype: DType) -> Rounding:
        return Rounding.of(self.arithmetic, dtype)

    def read(self, x: Ball, type: TensorType) -> Ball:
        """A quantized operand is taken as it is given: its codes times its scales, in the accumulator."""
        if not type.dtype.is_float:
            return x
        return stored(x, self.to(self.arithmetic.accumulator if type.quant else self.arithmetic.operands))

    def written(self, x: Ball, type: TensorType) -> Ball:
        if not type.dtype.is_float:
            return x
        return stored(x if type.quant else stored(x, self.to(self.arithmetic.result)), self.to(type.dtype))

    def results(self, op: Op, operands: Sequence[Ball]) -> tuple[Ball, ...]:
        if isinstance(op, ops.Recurrent):
            read = [self.read(ball, x.type) for ball, x in zip(operands[1:], op.operands[1:], strict=True)]
            out, state = recurrent(op, [operands[0], *read], self.arithmetic)
            return self.written(out, op.types[0]), state
        if isinstance(op, CustomParts):  # its kernel may hold a scalar more exactly than its parts do
            return _through(op, operands, self.whole, lambda x: rounded(x, self.to(x.held)) if x.held else x)
        if isinstance(op, ops.Custom):
            balls = declared(op, [x.value for x in operands], self.arithmetic, self.rows)
            return tuple(map(self.written, balls, op.types))
        return _through(op, operands, self.whole) if isinstance(op, ops.Fused) else (self.whole(op, operands),)

    def whole(self, op: ops.Base | ops.Composite, operands: Sequence[Ball]) -> Ball:
        """An op from memory to memory. Each part of a fused op may be run so."""
        if isinstance(op, ops.Scatter):  # the rows that it does not write are neither read nor rounded
            target, index, rows = operands
            return self.inner(op, [target, index, self.written(self.read(rows, op.rows.type), op.type)])
        codes = isinstance(op, ops.Linear | ops.MatMul | ops.ExpertLinear)  # a product's own bound covers their scales
        pairs = zip(operands, op.operands, strict=True)
        read = [ball if codes and x.type.quant else self.read(ball, x.type) for ball, x in pairs]
        return self.written(self.inner(op, read), op.type)

    def inner(self, op: ops.Base | ops.Composite, operands: Sequence[Ball]) -> Ball:
        """An op from registers to registers."""
        (value,) = meaning(op, [x.value for x in operands], self.rows)
        x, accumulator = operands[0], self.to(self.arithmetic.accumulator)
        if isinstance(op, ops.Elementwise):
            return elementwise(op, value, operands, self.arithmetic)
        match op:
            case ops.Quantize(_, format):
                if format.cast is not None:
                    return converted(value, x, self.to(format.cast))
                return quantized(value, x, format, accumulator)
            case ops.Reduce():
                return _reduced(op, value, x, accumulator)
            case ops.Linear() | ops.MatMul():
                return product(op, value, x, operands[1], accumulator)
            case ops.ExpertLinear():
                return expert_product(op, value, x, operands[1], operands[2].value, accumulator)
            case ops.TopK():
                return top_k(value, self.written(stored(x, accumulator), replace(op.x.type, quant=None)))
            case ops.Reshape() | ops.Transpose() | ops.Slice() | ops.Concat() | ops.Broadcast() | ops.LastRow():
                return self._moved(op, value, operands)
            case ops.Copy() | ops.Relayout() | ops.Gather() | ops.Scatter():
                return self._moved(op, value, operands)
            case ops.Activate() | ops.Softmax() | ops.RmsNorm() | ops.LayerNorm() | ops.Rotate():
                # The parts hold their constants in the op's dtype, so their value is not quite the meaning.
                (parts,) = _through(op, operands, self.inner, lambda ball: stored(ball, accumulator))
                return replace(parts, value=value).widened(np.abs(parts.value - value))
            case ops.LatentAttention() | ops.Conv() | ops.Pool():
                return _through(op, operands, self.inner)[0]
            case ops.IntLinear():
                return Ball(value).freed(np.asarray(any(x.reach.any() for x in operands)))
            case ops.MaskedAttention():
                return masked_attention(op, value, operands, self.arithmetic)
            case ops.Attention():
                return attention(op, value, operands, self.arithmetic, self.tiles)
            case _:
                assert_never(op)

    def _moved(self, op: ops.Move | ops.Gather | ops.Scatter, value: Array, operands: Sequence[Ball]) -> Ball:
        """Errors go where their values go."""
        data = [(x, node not in op.indices()) for x, node in zip(operands, op.operands, strict=True)]
        types = {x.held for x, moves in data if moves}
        held = types.pop() if len(types) == 1 else None
        if not op.type.dtype.is_float or not any(x.reach.any() for x in operands):
            return Ball(value, held=held)

        def move(field: Callable[[Ball], Array]) -> Array:
            fields = [np.broadcast_to(field(x), x.value.shape) if moves else x.value for x, moves in data]
            return meaning(op, fields, self.rows)[0]

        return Ball(value, move(lambda x: x.radius), move(lambda x: x.overflows) != 0, held)


def _reduced(op: ops.Reduce, value: Array, x: Ball, accumulator: Rounding) -> Ball:
    if not op.type.dtype.is_float:
        return Ball(value)
    reach, terms = np.broadcast_to(x.reach, x.value.shape), x.value.shape[op.axis]
    if op.kind in ("max", "min"):
        return stored(Ball.around(value, reach.max(op.axis, keepdims=True)), accumulator)
    carried, magnitude = (array.sum(op.axis, keepdims=True) for array in (reach, x.size))
    count = terms if op.kind == "mean" else 1
    start = Ball.around(value * count, carried).overflowing(np.isinf(value) & np.isinf(carried))
    total = summed(start, magnitude, accumulator, terms, steps=1, underflows=2 * terms)
    if op.kind == "sum":
        return total
    mean = replace(Ball.around(value, total.radius / count), overflows=total.overflows)
    return rounded(mean, accumulator, steps=2)  # it may multiply by a rounded 1 / terms
