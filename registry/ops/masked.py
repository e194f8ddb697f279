"""Attention as frameworks spell it: over a batch, with an additive mask and no cache."""

from math import inf

from registry.ir.classes import ClassId
from registry.ir.node import Value
from registry.ir.types import TensorType, broadcast
from registry.ops.base import MatMul, Reduce, Reshape, Transpose, fixed
from registry.ops.composite import Decomposable, Softmax, counting
from registry.ops.elementwise import Equal, Less, Where, alike


class MaskedAttention(Decomposable):
    """queries[b, rows, heads, d] against keys[b, slots, groups, d] and values[b, slots, groups, e].

    A score is scale * (query . key) + mask, and the mask broadcasts to [b, heads, rows, slots]. With `causal`,
    row r sees only the slots up to r. A row whose mask hides every slot gives zeros if `safe`, and else NaN.
    Whether a NaN or an infinity in a hidden slot reaches the row is left to the chip.
    """

    queries: Value
    keys: Value
    values: Value
    mask: Value | None
    scale: float
    causal: bool = False
    safe: bool = True

    @property
    def cls(self) -> ClassId:
        return ClassId.MASKED_ATTENTION

    def infer(self) -> TensorType:
        dtype = self.like(*self.operands).dtype
        self.require(all(len(x.type.shape) == 4 for x in self.operands), "needs operands of rank 4")
        (rows, heads, width), (slots, groups, key_width), (*held, out) = (
            [fixed(self, x, axis) for axis in (1, 2, 3)] for x in self.operands[:3]
        )
        batch = self.queries.type.shape[0]
        self.require(batch == self.keys.type.shape[0] == self.values.type.shape[0], "the batches differ")
        self.require(groups > 0 and heads % groups == 0, "the query heads must be a multiple of the key heads")
        self.require(width == key_width, "queries and keys must be equally wide")
        self.require(held == [slots, groups], "keys and values must have the same slots and heads")
        scores = batch, heads, rows, slots
        self.require(self.mask is None or broadcast(self.mask.type.shape, scores) == scores, "the mask does not fit")
        return TensorType((batch, rows, heads, out), dtype)

    def parts(self) -> tuple[Value]:
        batch, (_, rows, heads, out) = self.type.shape[0], self.type.capacity
        _, slots, groups, width = self.keys.type.capacity
        shared = batch, groups, heads // groups * rows
        queries = Reshape(Transpose(self.queries, (0, 2, 1, 3)), (*shared, width))
        scores = Reshape(MatMul(queries, Transpose(self.keys, (0, 2, 3, 1))), (batch, heads, rows, slots)) * self.scale
        if self.mask is not None:
            scores += self.mask
        if self.causal:
            scores = Where(Less(Reshape(counting(rows), (rows, 1)), counting(slots)), *alike(-inf, scores))
        weights: Value = Softmax(scores, 3)
        if self.safe and self.mask is not None and slots:
            weights = Where(Equal(*alike(Reduce(scores, "max", 3), -inf)), *alike(0, weights))
        mixed = MatMul(Reshape(weights, (*shared, slots)), Transpose(self.values, (0, 2, 1, 3)))
        return (Transpose(Reshape(mixed, (batch, heads, rows, out)), (0, 2, 1, 3)),)
