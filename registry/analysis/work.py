"""How many bytes an op must move and how many operations it must do. No weight is read to find out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from numerics.dtypes import Array
from registry import ops
from registry.analysis.reference import values_of
from registry.ir.graph import TensorGraph
from registry.ir.node import Constant, Input, Node, Pick, State, Value, walk
from registry.ir.types import TensorType
from registry.ops import Op, as_op
from registry.ops.composite import Attending, Decomposable
from registry.ops.latent import LatentAttending

_Product = ops.Linear | ops.MatMul | ops.ExpertLinear | ops.IntLinear | ops.Conv
_Multiplying = _Product | Attending | ops.MaskedAttention


@dataclass(frozen=True)
class Work:
    nbytes: int = 0
    """Each operand read once and each result written once. Of tables and caches, only the rows that are touched.

    Of experts, as many as there are choices, which is the most that can be read.
    """
    operations: int = 0
    """A multiply-add is two, and any other arithmetic on an element is one."""
    words: int = 0
    """For a product of integer codes, how many int8 products make one of its own; else 0."""
    multiply_adds: int = 0
    """Those of products and of attention."""


class Meter:
    """Counts the work of one run. Its inputs say how much of a cache each row sees; without them, it sees all."""

    def __init__(self, inputs: Mapping[str, Array] | None, rows: int) -> None:
        self._inputs, self._rows = inputs, rows
        self._spans: dict[tuple[Value, Value, int], tuple[int, int]] = {}

    @staticmethod
    def at_most(graph: TensorGraph) -> "Meter":
        """At the largest row count, with every cache full."""
        return Meter(None, graph.rows.most if graph.rows else 1)

    def op(self, op: Op, packed: Mapping[Value, int] | None = None) -> Work:
        if isinstance(op, LatentAttending):
            return self._latent(op, packed or {})
        results = op.parts() if isinstance(op, ops.Fused) else op.results
        parts = list(_unfused(op, results))
        read: dict[Value, float] = {}
        for part in parts:
            for number, x in enumerate(part.operands):
                read[x] = max(read.get(x, 0), self._share_read(part, number))
        nbytes = sum(read.get(x, 0) * (packed or {}).get(x, self.nbytes(x)) for x in set(op.operands))
        nbytes += sum(self._share_written(result) * self.nbytes(result) for result in results)
        words = max(map(_words, parts), default=0)
        products = sum(self._operations(part) for part in parts if isinstance(part, _Multiplying))
        return Work(round(nbytes), sum(map(self._operations, parts)), words, products // 2)

    def _latent(self, op: LatentAttending, packed: Mapping[Value, int]) -> Work:
        (rows, heads, _), (plain, rotated, rank, value) = op.type.at(self._rows), op.widths
        pairs, slots = self._seen(op)
        if isinstance(op, ops.ExpandedAttention):
            products = heads * (slots * rank * (plain + value) + pairs * (plain + rotated + value))
        else:
            products = heads * (rows * rank * (plain + value) + pairs * (2 * rank + rotated))
        nbytes = sum(packed.get(x, self.nbytes(x)) for x in {op, *op.operands} - {op.latents})
        nbytes += self.nbytes(op.latents) * slots / max(1, op.latents.type.capacity[0])
        return Work(round(nbytes), 2 * products, 0, products)

    def _operations(self, op: Op) -> int:
        match op:
            case ops.Linear(x) | ops.MatMul(x) | ops.ExpertLinear(x) | ops.IntLinear(x):
                return 2 * self._size(op.type) * x.type.at(self._rows)[-1]
            case ops.Conv(_, weight):
                return 2 * self._size(op.type) * prod(weight.type.capacity[1:])
            case ops.MaskedAttention(queries, keys, causal=causal):
                (batch, rows, heads, width), slots = queries.type.at(self._rows), keys.type.capacity[1]
                pairs = int(np.minimum(np.arange(rows) + 1, slots).sum()) if causal else rows * slots
                return 2 * batch * heads * pairs * (width + op.type.capacity[3])
            case Attending(queries, _, values):
                _, heads, width = queries.type.capacity
                return 2 * self._seen(op)[0] * heads * (width + values.type.capacity[2])
            case ops.TopK(x, k):
                return k * self._size(x.type)
            case ops.CausalConv():
                return 2 * self._size(op.x.type) * op.taps.type.capacity[0]
            case ops.GatedDelta():  # for each element of the state: a fading, and three multiply-adds
                return 7 * self._size(op.values.type) * op.keys.type.capacity[2]
            case Decomposable():
                return sum(self._operations(part) for node in walk(op.parts(), op.operands) if (part := as_op(node)))
            case ops.Reduce(x):
                return self._size(x.type)
        return 0 if isinstance(op, ops.Move | ops.Gather | ops.Scatter) else sum(map(self._size, op.types))

    def _share_read(self, op: Op, operand: int) -> float:
        match op, operand:
            case ops.Gather(x) | ops.Slice(x) | ops.LastRow(x), 0:
                return min(1, self._size(op.type) / max(1, self._size(x.type)))
            case ops.ExpertLinear(_, weights, chosen), 1:
                return min(1, self._size(chosen.type) / max(1, weights.type.capacity[0]))
            case ops.CausalConv() | ops.GatedDelta() as recurrent, 0:
                return self._share_carried(recurrent)
            case ops.Scatter(), 0:
                return 0
            case Attending(_, keys) as attention, 1 | 2:
                return self._seen(attention)[1] / max(1, keys.type.capacity[0])
        return 1

    def _share_written(self, result: Value) -> float:
        if isinstance(result, ops.Scatter):
            return self._size(result.rows.type) / max(1, self._size(result.type))
        if isinstance(result, Pick) and isinstance(result.op, ops.Recurrent) and result.index == 1:
            return self._share_carried(result.op)
        return 1

    def _share_carried(self, op: ops.Recurrent) -> float:
        """Of the state, if every row is of another sequence."""
        return min(1, self._size(op.sequences.type) / op.state.type.capacity[0])

    def _seen(self, op: Attending | LatentAttending) -> tuple[int, int]:
        """How many pairs of a row and a slot meet, and how many slots lie among them. All, if that takes a run."""
        slots = op.operands[1].type.capacity[0]
        key = op.start, op.stop, slots
        if key not in self._spans:
            above = walk([op.start, op.stop])
            computed = any(isinstance(node, State) or node.types[0].dtype.is_float for node in above)
            if self._inputs is None or computed:
                self._spans[key] = op.start.type.at(self._rows)[0] * slots, slots
            else:
                known: dict[Node, Array] = {x: self._inputs[x.key] for x in above if isinstance(x, Input)}
                start, stop = (edge.clip(0, slots) for edge in values_of([op.start, op.stop], known, self._rows))
                among = max(0, int(stop.max(initial=0)) - int(start.min(initial=slots)))
                self._spans[key] = int(np.maximum(stop - start, 0).sum()), among
        return self._spans[key]

    def _size(self, type: TensorType) -> int:
        return prod(type.at(self._rows))

    def nbytes(self, value: Value) -> float:
        quant, size = value.type.quant, self._size(value.type)
        if quant is None:
            return value.tensor.nbytes if isinstance(value, Constant) else size * value.type.dtype.itemsize
        if quant.cast is not None:
            return size * quant.cast.itemsize
        return size * (quant.bits * quant.words / 8 + (4 / quant.block if quant.scale_by == "block" else 0))


def _unfused(op: Op, results: tuple[Value, ...]) -> Iterator[Op]:
    for node in walk(results, op.operands):
        if isinstance(node, ops.Fused):
            yield from _unfused(node, node.parts())
        elif part := as_op(node):
            yield part


def _words(op: Op) -> int:
    if isinstance(op, ops.IntLinear):
        return 1
    quant = op.operands[0].type.quant if isinstance(op, _Product) else None
    return 0 if quant is None or quant.cast is not None else quant.words * -(-quant.bits // 8)
