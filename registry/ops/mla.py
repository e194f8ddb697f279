"""Multi-head latent attention (MLA): each head derives its own keys and values from one cached row a token."""

from typing import NamedTuple

from numerics import DType
from registry.ir import ClassId, Decomposable, TensorType, Value
from registry.ir.op import Fusion, fixed
from registry.ir.unit import Counts, Run
from registry.ops.attention import Attention
from registry.ops.elementwise import cast
from registry.ops.matmul import Linear, MatMul
from registry.ops.moves import Broadcast, Concat, Reshape, Slice, Transpose


class Widths(NamedTuple):
    plain: int
    rotated: int
    rank: int
    value: int


class LatentAttending(Decomposable):
    """Queries [rows, heads, plain + rotated] against latents [slots, rank + rotated], with the spans of `Attention`.

    The first `rank` of a latent row are multiplied by key_weight[heads * plain, rank] for each head's key, and by
    value_weight[heads * value, rank] for its value. The rest of the row ends the key of every head.
    """

    queries: Value
    latents: Value
    key_weight: Value
    value_weight: Value
    start: Value
    stop: Value
    scale: float

    def infer(self) -> TensorType:
        queries, latents, *weights = (x.type for x in self.operands[:4])
        self.require(len(queries.shape) == 3 and len(latents.shape) == 2, "needs queries of rank 3 and latents of 2")
        self.require(latents.dtype.is_float and all(len(w.shape) == 2 for w in weights), "needs matrices of floats")
        self.like(self.queries, self.key_weight, self.value_weight)
        self.require(heads := fixed(self, self.queries, 1), "there are no heads")
        fixed(self, self.latents, 0)
        plain, rotated, rank, value = self.widths
        self.require(min(plain, rotated) >= 0, "a latent row must hold the weights' width, then the end of a key")
        for weight, name, width in zip(weights, ("key", "value"), (plain, value), strict=True):
            self.require(weight.shape == (heads * width, rank), f"the {name} weight must be [{heads * width}, {rank}]")
        for edge in self.start.type, self.stop.type:
            self.require(
                edge.shape == queries.shape[:1] and edge.dtype is DType.I32, "start and stop must be i32[rows]"
            )
        return TensorType((queries.shape[0], heads, value), queries.dtype)

    @property
    def widths(self) -> Widths:
        rank = fixed(self, self.key_weight, 1)
        rotated = fixed(self, self.latents, 1) - rank
        value = fixed(self, self.value_weight, 0) // fixed(self, self.queries, 1)
        return Widths(fixed(self, self.queries, 2) - rotated, rotated, rank, value)


class LatentAttention(LatentAttending):
    """Absorbed MLA: the weights apply to the queries and to the result, and all heads attend to the latent rows."""

    cls = ClassId.LATENT_ATTENTION
    reads_state = (1,)

    def parts(self) -> tuple[Value]:
        plain, rotated, rank, value = self.widths
        heads, slots = self.type.capacity[1], self.latents.type.capacity[0]

        def by_head(x: Value, weights: Value) -> Value:
            return Transpose(MatMul(Transpose(x, (1, 0, 2)), weights), (1, 0, 2))

        absorbed = by_head(Slice(self.queries, 2, 0, plain), Reshape(self.key_weight, (heads, plain, rank)))
        queries = Concat((absorbed, Slice(self.queries, 2, plain, plain + rotated)), 2)
        keys = Reshape(self.latents, (slots, 1, rank + rotated))
        mixed = Attention(queries, keys, Slice(keys, 2, 0, rank), self.start, self.stop, self.scale)
        return (by_head(mixed, Transpose(Reshape(self.value_weight, (heads, value, rank)), (0, 2, 1))),)

    def work(self, run: Run) -> Counts:
        (rows, heads, _), (plain, rotated, rank, value) = run.shape(self), self.widths
        pairs, seen = run.seen(self.start, self.stop, self.latents.type.capacity[0])
        products = heads * (rows * rank * (plain + value) + pairs * (2 * rank + rotated))
        return Counts(2 * products, products, read={1: seen})


class ExpandedAttention(LatentAttending, Fusion):
    """Expanded MLA: each head's keys and values are computed, then read in tiles as the contract's `attention` says."""

    cls = ClassId.EXPANDED_ATTENTION
    tiled = True

    def parts(self) -> tuple[Value]:
        plain, rotated, rank, value = self.widths
        heads, slots = self.type.capacity[1], self.latents.type.capacity[0]
        latents = cast(self.latents, self.type.dtype)
        compressed, shared = Slice(latents, 1, 0, rank), Slice(latents, 1, rank, rank + rotated)
        own = Reshape(Linear(compressed, self.key_weight), (slots, heads, plain))
        keys = Concat((own, Broadcast(Reshape(shared, (slots, 1, rotated)), (slots, heads, rotated))), 2)
        values = Reshape(Linear(compressed, self.value_weight), (slots, heads, value))
        return (Attention(self.queries, keys, values, self.start, self.stop, self.scale),)

    def work(self, run: Run) -> Counts:
        heads, slots = self.type.capacity[1], self.latents.type.capacity[0]
        plain, rotated, rank, value = self.widths
        pairs, seen = run.seen(self.start, self.stop, slots)
        products = heads * (round(seen * slots) * rank * (plain + value) + pairs * (plain + rotated + value))
        return Counts(2 * products, products, read={1: seen})
