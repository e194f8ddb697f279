"""Small networks for integer chips, and ranges for them that are measured by the reference semantics."""

import numpy as np

from registry.analysis.reference import values_of
from shims import DType, GraphBuilder, IntegerKnobs, IntegerShim, ReferenceShim, ops, plan
from shims.calibration import Calibrated, Calibration, value_names
from shims.planner.prepare import calibrated_form


class PaperNpu(IntegerShim):
    """The integer NPU, emulated, so that no kernel is compiled. Its ops stay apart, so that tests can see them."""

    link = None
    held = ("fixed_point_chain", "elementwise_chain")

    def __init__(self, **knobs):
        super().__init__(IntegerKnobs(**knobs))


def min_max(graph, *samples):
    """It leaves out what is huge, as a mask's elements are."""
    form = calibrated_form(graph)
    names = value_names(form)
    zeros = {x: np.zeros(x.type.shape) for x in form.states}
    seen = [values_of(list(names), zeros | {x: np.asarray(each[x.key]) for x in form.inputs}) for each in samples]
    entries = {}
    for name, *arrays in zip(names.values(), *seen, strict=True):
        values = np.concatenate([array.ravel() for array in arrays])
        kept = values[np.abs(values) < 5000]
        low, high = float(kept.min(initial=0)), float(kept.max(initial=0))
        entries[name] = Calibrated(low=low, high=high if high > low else 1.0, masked=len(kept) < len(values))
    return Calibration(values=entries)


def sqnr(got, wanted):
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(np.square(wanted, dtype=float).sum() / np.square(got - wanted, dtype=float).sum()))


def in_floats(graph, inputs):
    return plan(graph, ReferenceShim()).run(inputs)


def normal(b, random, *shape, scale=1.0):
    return b.constant((scale * random.standard_normal(shape)).astype(np.float32))


def residual_network(seed=0):
    """A stem with a batch norm and a max pool, a block with a shortcut, and a classifier. It comes with inputs."""
    b, random = GraphBuilder(), np.random.default_rng(seed)

    def conv(name, x, out, size, groups=1):
        with b.scope(name):
            each = x.type.shape[-1] // groups
            weight = normal(b, random, out, size, size, each, scale=(size * size * each) ** -0.5)
            y = b.conv(x, weight, ops.Window((size, size), pads=((size // 2,) * 2,) * 2))
            return y * b.constant(random.uniform(0.5, 2, out)) + normal(b, random, out, scale=0.3)

    x = b.transpose(b.input("image", (2, 3, 12, 12)), (0, 2, 3, 1))
    x = b.pool(b.activate(conv("stem", x, 16, 3), "relu"), "max", ops.Window((3, 3), (2, 2), pads=((1, 1), (1, 1))))
    y = conv("narrow", b.activate(conv("depthwise", x, 16, 3, groups=16), "relu"), 16, 1)
    with b.scope("shortcut"):
        x = b.activate(x + y, "relu")
    with b.scope("head"):
        pooled = b.reshape(b.reduce(b.reduce(x, "mean", 2), "mean", 1), (2, 16))
        logits = b.linear(pooled, normal(b, random, 10, 16, scale=0.25), normal(b, random, 10))
    return b.build({"logits": logits}), {"image": random.standard_normal((2, 3, 12, 12)).astype(np.float32)}


def encoder(seed=0, hidden=-3.4e38):
    """An embedding and a layer of BERT, whose mask is spelled as exporters do. The last places are padding."""
    b, random = GraphBuilder(), np.random.default_rng(seed)
    batch, rows, heads, width = 2, 12, 2, 32

    def dense(name, x, out):
        with b.scope(name):
            k = x.type.shape[-1]
            return b.linear(x, normal(b, random, out, k, scale=k**-0.5), normal(b, random, out, scale=0.1))

    def norm(name, x):
        with b.scope(name):
            return b.layer_norm(x, b.constant(random.uniform(0.5, 1.5, width)), normal(b, random, width, scale=0.1))

    tokens, seen = b.input("tokens", (batch, rows), DType.I64), b.input("mask", (batch, rows), DType.I64)
    with b.scope("mask"):
        mask = (1 - b.cast(b.reshape(seen, (batch, 1, 1, rows)), DType.F32)) * hidden
    with b.scope("embedding"):
        x = norm("norm", b.gather(normal(b, random, 50, width), tokens) + normal(b, random, rows, width))
    q, k, v = (b.reshape(dense(name, x, width), (batch, rows, heads, -1)) for name in "qkv")
    with b.scope("attention"):
        scores = b.matmul(b.transpose(q, (0, 2, 1, 3)), b.transpose(k, (0, 2, 3, 1))) / 4 + mask
        mixed = b.transpose(b.matmul(b.softmax(scores), b.transpose(v, (0, 2, 1, 3))), (0, 2, 1, 3))
        x = norm("norm", x + dense("out", b.reshape(mixed, (batch, rows, width)), width))
    with b.scope("mlp"):
        x = norm("norm", x + dense("down", b.activate(dense("up", x, 64), "gelu"), width))
    inputs = {
        "tokens": random.integers(50, size=(batch, rows)),
        "mask": (np.arange(rows) < [[12], [5]]).astype(np.int64),
    }
    return b.build({"y": x}), inputs
