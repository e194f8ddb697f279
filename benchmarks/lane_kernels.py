"""The lane's heaviest kernels by themselves, at real sizes and the default knobs, on one row and on 64."""

from collections.abc import Callable
from functools import partial

import numpy as np

from shims import Array, GraphBuilder, LaneShim, Tensor, Value, WeightFormat, ops, profile

Layer = Callable[[GraphBuilder, int], Value]
SLOTS = 1024


def weights(b: GraphBuilder, format: WeightFormat, *shape: int) -> Value:
    """No product's time depends on its codes, so every byte is the same. As a scale, it is a normal number."""
    width = format.nbytes(shape[-1])
    return b.constant(Tensor(shape, format, lambda start, stop: np.full((stop - start, width), 0x3C, np.uint8)))


def product(format: WeightFormat, b: GraphBuilder, rows: int) -> Value:
    return b.linear(b.input("x", (rows, 4096)), weights(b, format, 16384, 4096))


def experts(b: GraphBuilder, rows: int) -> Value:
    chosen = b.top_k(b.input("scores", (rows, 32)), 8)
    return b.expert_linear(b.input("x", (rows, 2048)), weights(b, WeightFormat.Q4_0, 32, 1536, 2048), chosen)


def latent(b: GraphBuilder, rows: int) -> Value:
    keys, values = (weights(b, WeightFormat.Q8_0, 16 * 128, 512) for _ in "kv")
    start, stop = b.input("zeros", (rows,), "i32"), b.input("positions", (rows,), "i32")
    return b.latent_attention(
        b.input("q", (rows, 16, 192)), b.input("c", (SLOTS, 576)), keys, values, start, stop, 0.07
    )


def delta(b: GraphBuilder, rows: int) -> Value:
    state = b.state("memory", (1, 32, 128, 128), role="recurrent")
    places = b.input("zeros", (rows,), "i32"), b.input("positions", (rows,), "i32")
    queries, keys, values = (b.input(name, (rows, heads, 128)) for name, heads in (("q", 16), ("k", 16), ("v", 32)))
    rate = ops.Sigmoid(b.input("rate", (rows, 32)))
    out, after = ops.GatedDelta(state, *places, queries, keys * 0.05, values, -rate, rate).results
    b.update(state, after)
    return out


def measured(layer: Layer, rows: int) -> str:
    """Of the graph's slowest op."""
    b, rng = GraphBuilder(), np.random.default_rng(0)
    graph = b.build({"y": layer(b, rows)})
    given: dict[str, Array] = {"zeros": np.zeros(rows, np.int32), "positions": np.arange(SLOTS - rows, SLOTS)}
    inputs = {x.key: given.get(x.key, rng.standard_normal(x.type.capacity)) for x in graph.inputs}
    (plan,) = profile(graph, LaneShim(), inputs=inputs, runs=15).plans
    op = max(plan.launches, key=lambda launch: launch.seconds)
    return f"{op.nbytes / op.seconds / 1e9:.0f} | {op.operations / op.seconds / 1e9:.0f}"


def main() -> None:
    layers: dict[str, Layer] = {f"product, {format.name}": partial(product, format) for format in WeightFormat}
    layers |= {"8 of 32 experts, Q4_0": experts, "latent attention": latent, "gated delta": delta}
    print("| Kernel | 1 row: GB/s | GOP/s | 64 rows: GB/s | GOP/s |\n|---|---|---|---|---|")
    for name, layer in layers.items():
        print(f"| {name} | {measured(layer, 1)} | {measured(layer, 64)} |", flush=True)


if __name__ == "__main__":
    main()
