"""How planning time grows: a model, and one with ten times the layers. It exits with 1 past twelve times as long."""

import argparse
import time
from collections.abc import Callable

import numpy as np

from shims import CubeShim, DType, GraphBuilder, LaneShim, Plan, Rows, Tensor, TensorGraph, Value, plan

WIDTH, HEADS, CONTEXT, MOST_GROWTH = 256, 4, 512, 12


def transformer(layers: int) -> TensorGraph:
    """With a 64-bit detour in each layer, so that an NPU needs its fallback all the way through."""
    b, rows = GraphBuilder(), Rows(2, 64)
    x, slots = b.input("x", (rows, WIDTH)), b.input("slots", (rows,), "i32")

    def weight(*shape: int) -> Value:
        return b.constant(Tensor.computed(shape, DType.F32, lambda: np.zeros(shape)))

    for layer in range(layers):
        with b.scope(f"layers.{layer}"):
            h = b.rms_norm(x, weight(WIDTH))
            q, k, v = (b.reshape(b.linear(h, weight(WIDTH, WIDTH)), (rows, HEADS, -1)) for _ in "qkv")
            caches = [b.state(f"layers.{layer}.{name}", (CONTEXT, *k.type.capacity[1:]), role="cache") for name in "kv"]
            keys, values = (b.update(old, b.scatter(old, slots, new)) for old, new in zip(caches, (k, v), strict=True))
            mixed = b.reshape(b.attention(q, keys, values, slots - slots, slots + 1), (rows, WIDTH))
            x = x + b.linear(mixed, weight(WIDTH, WIDTH))
            h = b.cast(b.cast(b.rms_norm(x, weight(WIDTH)), "i64"), "f32")
            gate, up = (b.linear(h, weight(WIDTH, WIDTH)) for _ in "gu")
            x = x + b.linear(b.activate(gate, "silu") * up, weight(WIDTH, WIDTH))
    return b.build({"y": x})


def seconds(planner: Callable[[TensorGraph], Plan], layers: int) -> float:
    graph = transformer(layers)
    start = time.perf_counter()
    planner(graph)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    planners: dict[str, Callable[[TensorGraph], Plan]] = {
        "lane": lambda graph: plan(graph, LaneShim()),
        "cube with the lane as fallback": lambda graph: plan(graph, CubeShim(), LaneShim()),
    }
    sizes, growths = (options.layers, 10 * options.layers), []
    for name, planner in planners.items():
        rounds = [[seconds(planner, layers) for layers in sizes] for _ in range(options.rounds)]
        small, large = map(min, zip(*rounds, strict=True))
        growths.append(large / small)
        ops = " and ".join(f"{len(transformer(layers).ops):,}" for layers in sizes)
        print(f"{name}: {ops} ops in {small:.2f} s and {large:.2f} s, {growths[-1]:.1f} times as long", flush=True)
    raise SystemExit(int(max(growths) > MOST_GROWTH))


if __name__ == "__main__":
    main()
