"""ResNet-50 on the CPU lane, in f32 and in integers, with random weights.

    python -m benchmarks.integer [--threads N] [--isa NAME]

On one thread the times are CPU time, so other work on the machine disturbs them little.
"""

import argparse
import time

import numpy as np

from numerics import DType, FixedPoint
from registry.idioms import constant, integer
from registry.idioms.integer import Codes, Grid, Weights
from shims import GraphBuilder, Knobs, LaneShim, ops, plan

STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))
"""The width, the number of blocks, and the first one's stride."""
IMAGE = (1, 224, 224, 3)


def window(size, stride):
    return ops.Window((size, size), (stride, stride), pads=((size // 2, size // 2),) * 2)


class Floats:
    dtype = DType.F32

    def __init__(self):
        self.random = np.random.default_rng(0)

    def start(self, x):
        return x

    def conv(self, x, out, size, stride=1, relu=True):
        shape = out, size, size, x.type.shape[-1]
        weight = self.random.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:]), dtype=np.float32)
        y = ops.Conv(x, constant(weight), window(size, stride)) + constant(np.zeros(out, np.float32))
        return ops.Activate(y, "relu") if relu else y

    def add(self, a, b):
        return ops.Activate(a + b, "relu")

    def max_pool(self, x):
        return ops.Pool(x, "max", window(3, 2))

    def end(self, x):
        return self.conv(ops.Pool(x, "sum", ops.Window((7, 7))) / 49, 1000, 1, relu=False)


class Integers(Floats):
    unit = FixedPoint()

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def grid(self, relu):
        if self.dtype is DType.I16:
            return Grid(self.random.uniform(2e-4, 3e-4), 0, self.dtype, 0 if relu else None)
        return Grid(self.random.uniform(0.02, 0.04), -128 if relu else int(self.random.integers(-20, 20)))

    def start(self, x):
        return Codes(x, self.grid(relu=False))

    def conv(self, x, out, size, stride=1, relu=True):
        shape = out, size, size, x.value.type.shape[-1]
        codes = constant(self.random.integers(-127, 128, shape, np.int8))
        weights = Weights(codes, self.random.uniform(0.5, 1, out) / 70 / np.sqrt(np.prod(shape[1:])))
        return integer.conv(x, weights, np.zeros(out), window(size, stride), self.grid(relu), self.unit)

    def add(self, a, b):
        return integer.add(a, b, self.grid(relu=True), self.unit)

    def max_pool(self, x):
        return integer.max_pool(x, window(3, 2))

    def end(self, x):
        pooled = integer.average_pool(x, ops.Window((7, 7)), self.grid(relu=True), self.unit)
        return self.conv(pooled, 1000, 1, relu=False).value


def resnet50(layers):
    b = GraphBuilder()
    x = layers.max_pool(layers.conv(layers.start(b.input("x", IMAGE, layers.dtype)), 64, 7, 2))
    for width, blocks, first_stride in STAGES:
        for block, stride in enumerate([first_stride, *[1] * (blocks - 1)]):
            shortcut = x if block else layers.conv(x, 4 * width, 1, stride, relu=False)
            y = layers.conv(layers.conv(x, width, 1), width, 3, stride)
            x = layers.add(layers.conv(y, 4 * width, 1, relu=False), shortcut)
    return b.build({"y": layers.end(x)})


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--isa")
    arguments = parser.parse_args()
    lane = LaneShim(Knobs(threads=arguments.threads, **{"isa": arguments.isa} if arguments.isa else {}))
    clock = time.process_time if arguments.threads == 1 else time.perf_counter
    image = np.random.default_rng(0).integers(-100, 100, IMAGE)

    forms = {"f32": Floats(), "int8": Integers(DType.I8), "int16 by int8": Integers(DType.I16)}
    plans = {name: plan(resnet50(layers), lane) for name, layers in forms.items()}
    best = dict.fromkeys(plans, np.inf)
    for _ in range(12):
        for name, made in plans.items():
            start = clock()
            made.run({"x": image})
            best[name] = min(best[name], clock() - start)
    print(lane.name())
    for name, made in plans.items():
        weights, speed = made.memory.weights / 1e6, best["f32"] / best[name]
        print(
            f"{name:14} {1e3 * best[name]:6.1f} ms  {speed:4.2f}x  {len(made.launches):3} launches  {weights:5.1f} MB"
        )


if __name__ == "__main__":
    main()
