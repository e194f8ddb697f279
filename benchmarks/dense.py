"""The lane's dense kernels by themselves, at the sizes of BERT, MiniLM and ResNet-50.

    python -m benchmarks.dense [--threads N] [--isa NAME] [WORD ...]

With words, only the rows whose names hold one. Each row is one plan of several layers, each with its own weights.
"""

import argparse
import statistics
from functools import partial

import numpy as np

from registry.analysis.work import Meter
from shims import GraphBuilder, Knobs, LaneShim, Tensor, ops, plan
from shims.tools.profile.timing import timed

LAYERS = 8


class Layers(GraphBuilder):
    def __init__(self):
        super().__init__()
        self.arrays = {}

    def fed(self, *shape, dtype="f4"):
        name = str(len(self.arrays))
        self.arrays[name] = np.ones(shape, dtype)
        return self.input(name, shape, np.dtype(dtype))

    def held(self, *shape, dtype="f4"):
        return ops.Constant(Tensor.of(np.ones(shape, dtype)))


def linear(rows, n, k, b, weights="held", activation=None):
    y = ops.Linear(b.fed(rows, k), getattr(b, weights)(n, k)) + b.held(n)
    return b.activate(y, activation) if activation else y


def matmul(batch, rows, n, k, b):
    return ops.MatMul(b.fed(batch, rows, k), b.fed(batch, k, n))


def integer(rows, n, k, b, activation=None):
    y = ops.Cast(ops.IntLinear(b.fed(rows, k, dtype="u1"), b.held(n, k, dtype="i1")), b.held(1).type.dtype) * b.held(n)
    return b.activate(y, activation) if activation else y


def convolution(side, channels, out, size, b, stride=1, groups=1, residual=False):
    window = ops.Window((size, size), (stride, stride), pads=((size // 2,) * 2,) * 2)
    y = ops.Conv(b.fed(1, side, side, channels), b.held(out, size, size, channels // groups), window) + b.held(out)
    return b.activate(y + b.fed(*y.type.shape) if residual else y, "relu")


def pool(b):
    return ops.Pool(b.fed(1, 112, 112, 64), "max", ops.Window((3, 3), (2, 2), pads=((1, 1), (1, 1))))


def attention(rows, slots, width, b):
    operands = (b.fed(1, count, 12, width) for count in (rows, slots, slots))
    return ops.MaskedAttention(*operands, b.fed(1, 1, 1, slots), width**-0.5)


def layer_norm(b):
    return ops.LayerNorm(b.fed(128, 768), b.held(768), b.held(768), 1e-12)


ROWS = {
    "linear 16x1536x384": partial(linear, 16, 1536, 384),
    "linear 128x384x384": partial(linear, 128, 384, 384),
    "linear 128x768x3072": partial(linear, 128, 768, 3072),
    "linear 197x3072x768, gelu": partial(linear, 197, 3072, 768, activation="gelu"),
    "linear 1024x1536x384": partial(linear, 1024, 1536, 384),
    "run-time linear 128x3072x768": partial(linear, 128, 3072, 768, weights="fed"),
    "run-time linear 1x3072x768": partial(linear, 1, 3072, 768, weights="fed"),
    "run-time matmul 128x3072x768": partial(matmul, 1, 128, 3072, 768),
    "run-time matmul 1x3072x768": partial(matmul, 1, 1, 3072, 768),
    "int8 16x1536x384": partial(integer, 16, 1536, 384),
    "int8 128x384x1536": partial(integer, 128, 384, 1536),
    "int8 128x1536x384, gelu": partial(integer, 128, 1536, 384, activation="gelu"),
    "convolution 7x7 at 224, 3 to 64": partial(convolution, 224, 3, 64, 7, stride=2),
    "convolution 3x3 at 56, 64 to 64": partial(convolution, 56, 64, 64, 3),
    "convolution 1x1 at 56, 64 to 256": partial(convolution, 56, 64, 256, 1, residual=True),
    "convolution 3x3 at 14, 256 to 256": partial(convolution, 14, 256, 256, 3),
    "convolution 3x3 at 7, 512 to 512": partial(convolution, 7, 512, 512, 3),
    "convolution 3x3 at 28, 256 in 32 groups": partial(convolution, 28, 256, 256, 3, groups=32),
    "depthwise 3x3 at 56, 144": partial(convolution, 56, 144, 144, 3, groups=144),
    "pool 3x3 at 112, 64": pool,
    "attention 128x128x32": partial(attention, 128, 128, 32),
    "attention 197x197x64": partial(attention, 197, 197, 64),
    "attention 1x1024x64": partial(attention, 1, 1024, 64),
    "layer norm 128x768": layer_norm,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--threads", type=int, default=Knobs().threads)
    parser.add_argument("--isa", default="auto")
    parser.add_argument("--runs", type=int, default=9)
    options = parser.parse_args()
    print("| Kernel | microseconds: median (least-most) of the layers | GOP/s | GB/s |\n|---|---|---|---|")
    for name, layer in ROWS.items():
        if options.words and not any(word in name for word in options.words):
            continue
        b = Layers()
        graph = b.build({str(number): layer(b) for number in range(LAYERS)})
        p = plan(graph, LaneShim(Knobs(threads=options.threads, isa=options.isa)))
        p.run(b.arrays)
        times = [1e6 * sum(launches) for launches in timed(p, b.arrays, options.runs).steps.values()]
        work, median = p.schedule.steps[0].work(Meter.at_most(graph)), statistics.median(times)
        rates = f"{work.operations / median / 1e3:.0f} | {work.nbytes / median / 1e3:.0f}"
        print(f"| {name} | {median:.0f} ({min(times):.0f}-{max(times):.0f}) | {rates} |", flush=True)


if __name__ == "__main__":
    main()
