"""The integer ops, and the layers that are built of them, against Arm's TOSA reference model, bit for bit."""

from itertools import product

import numpy as np
import pytest

from numerics import DType, FixedPoint
from numerics.fixed_point import code_range, multiplier_and_shift
from registry import ops
from registry.analysis.reference import values_of
from registry.idioms import constant, integer
from registry.idioms.integer import Codes, Grid
from registry.ir import Input, TensorType
from tests.support import tosa

I8, U8, I16, I32, I64 = DType.I8, DType.U8, DType.I16, DType.I32, DType.I64
WINDOWS = [
    ops.Window((3, 3), pads=((1, 1), (1, 1))),
    ops.Window((3, 3), strides=(2, 2), pads=((1, 1), (2, 0))),
    ops.Window((2, 3), strides=(1, 2), pads=((1, 0), (0, 0))),
    ops.Window((7, 7)),
]
DILATED = ops.Window((3, 2), strides=(2, 1), dilations=(1, 3), pads=((2, 0), (1, 2)))


class Oracle:
    def __init__(self, folder):
        self.folder, self.known, self.random = folder, {}, np.random.default_rng(0)

    def given(self, values, dtype):
        x = Input(str(len(self.known)), TensorType(np.shape(values), dtype))
        self.known[x] = np.asarray(values, dtype.numpy)
        return x

    def values(self, shape, low, high):
        """Along the first axis: all the lowest, all the highest, either, and then any."""
        values = self.random.integers(low, high, shape, endpoint=True)
        values[0], values[1], values[2] = low, high, self.random.choice([low, high], shape[1:])
        return values

    def codes(self, shape, dtype):
        return self.given(self.values(shape, *code_range(dtype)), dtype)

    def zero(self, dtype):
        low, high = code_range(dtype)
        return int(self.random.choice([low, high, self.random.integers(low, high)])) if dtype.itemsize == 1 else 0

    def agrees(self, outputs):
        theirs = tosa.run(outputs, self.known, self.folder)
        for op, ours, wanted in zip(outputs, values_of(outputs, self.known), theirs, strict=True):
            np.testing.assert_array_equal(ours, wanted, repr(op), strict=True)


@pytest.fixture
def o(tmp_path):
    return Oracle(tmp_path)


def rescales(o, source, dtype, bits, rounding):
    """A channel for every shift, with a power of two, the largest multiplier, the smallest, and any other."""
    shift = np.arange(2, 63).repeat(4)
    others = o.random.integers(2 ** (bits - 1), size=61)
    multiplier = np.column_stack([[2 ** (bits - 2)] * 61, [2 ** (bits - 1) - 1] * 61, [1] * 61, others]).ravel()
    x_zero, (low, high) = o.zero(source), code_range(source)
    legal = 2.0 ** (shift - 1) if bits == 32 else 2.0 ** (shift + 30) / multiplier  # beyond this TOSA says nothing
    low, high = np.ceil(np.maximum(low - x_zero, -legal)), np.floor(np.minimum(high - x_zero, legal - 1))
    ties = np.rint((o.random.integers(-9, 9, (30, 1)) + 0.5) * 2.0**shift / multiplier)
    steps = [
        low,
        high,
        low + 1,
        *(ties - 1),
        *ties,
        *(ties + 1),
        *o.random.uniform(low, high, (30, len(shift))).round(),
    ]
    x = o.given(np.clip(steps, low, high) + x_zero, source)
    factors = constant(multiplier, DType.of(f"i{bits}")), constant(shift, I8)
    yield ops.Rescale(x, *factors, dtype, x_zero, o.zero(dtype), rounding)
    if source is I32 and dtype in (I8, I16):
        factors = map(constant, multiplier_and_shift([2**-9], bits))
        yield ops.Rescale(o.given(np.arange(-3000, 3000), I32), *factors, dtype, 0, 0, rounding, low=-3, high=4)


@pytest.mark.parametrize(("bits", "rounding"), [(32, "single"), (32, "double"), (16, "single")])
def test_rescale(o, bits, rounding):
    pairs = [
        *product((I8, I16, I32, I64)[: 3 + (bits == 16)], (I8, I16, I32)),
        (U8, I8),
        (I8, U8),
        (U8, I16),
        (I16, U8),
    ]
    o.agrees([op for source, dtype in pairs for op in rescales(o, source, dtype, bits, rounding)])


def test_the_other_rounding_would_be_caught(o):
    single = next(rescales(o, I32, I32, 32, "single"))
    double = ops.Rescale(*single.operands, I32, rounding="double")
    assert (tosa.run([single], o.known, o.folder)[0] != values_of([double], o.known)[0]).mean() > 0.01


def test_the_oracle_objects_to_what_tosa_leaves_unpredictable(o):
    with pytest.raises(AssertionError, match="apply_scale_32"):
        o.agrees([ops.Rescale(o.given([2**20], I32), constant([2**30], I32), constant([10], I8), I8)])


def test_table_on_every_code(o):
    steep = np.tile([-32768, -1, 32766, 32767, 0], 103)[:513]
    tables = [(o.random.permutation(256) - 128, I8), (steep, I16), (o.random.integers(-16384, 16384, 513), I16)]
    every = {dtype: o.given(np.arange(code_range(dtype)[0], code_range(dtype)[1] + 1), dtype) for dtype in (I8, I16)}
    o.agrees([ops.Table(every[dtype], constant(entries, dtype)) for entries, dtype in tables])


def weighted(o, shape, x):
    """The fields that follow x."""
    sums = I64 if x is I16 else I32
    weight = constant(o.values(shape, *code_range(I8)), I8)
    bias = constant(o.values(shape[:1], *code_range(sums, 47 if x is I16 else 31)), sums)
    zero = constant(np.full([1] * len(shape), o.zero(I8)), I8)
    return weight, bias, o.zero(x), zero, None, 0, 8, sums, None


@pytest.mark.parametrize("dtype", [I8, I16])
def test_convolution_and_linear(o, dtype):
    x, shapes = o.codes((4, 7, 7, 5), dtype), [(6, 5), (5, 1), (10, 1)]
    outputs = [
        ops.QuantizedConv(x, *weighted(o, (out, *window.size, each), dtype), window)
        for window, (out, each) in product([*WINDOWS, DILATED], shapes)
    ]
    o.agrees([*outputs, ops.QuantizedLinear(o.codes((5, 1, 2, 4099), dtype), *weighted(o, (4, 4099), dtype))])


def test_matmul(o):
    def matmul(dtype, k):
        a, b = o.codes((5, 3, k), dtype), o.codes((5, k, 7), dtype)
        return ops.QuantizedMatMul(a, b, o.zero(dtype), o.zero(dtype), I64 if dtype is I16 else I32)

    o.agrees([matmul(dtype, k) for dtype, k in product((I8, I16), (1, 37, 4099))])


def test_pools(o):
    images = [o.codes((6, 7, 7, 32), dtype) for dtype in (I8, I16)] + [o.given(o.values((6, 7, 7, 32), -2, 2), I8)]
    outputs = [ops.Pool(x, "max", window) for x, window in product(images, WINDOWS)]
    for x, window in product(images, WINDOWS):
        zeros = o.zero(x.type.dtype), o.zero(x.type.dtype)
        outputs += [ops.QuantizedAveragePool(x, window), ops.QuantizedAveragePool(x, window, *zeros)]
    o.agrees(outputs)


@pytest.mark.parametrize("unit", [FixedPoint(rounding="double"), FixedPoint(multiplier_bits=16)], ids=["32", "16"])
@pytest.mark.parametrize("dtype", [I8, I16])
def test_the_layers_are_legal_tosa_with_no_unpredictable_step(o, dtype, unit):
    def grid(largest):
        return Grid(largest / code_range(dtype)[1], o.zero(dtype) // 2, dtype)

    x, y = (Codes(o.codes((5, 7, 7, 24), dtype), grid(largest)) for largest in (8, 0.1))
    mask = Codes(o.given(o.random.choice([0, -100], (7, 24)), dtype), Grid(1e36, 0, dtype))
    keep, (gain, bias) = o.given(o.random.random((7, 24)) < 0.6, DType.BOOL), o.random.normal(size=(2, 24))
    layers = [
        integer.add(x, y, grid(8), unit),
        integer.sub(y, x, grid(1e-4), unit),
        integer.mul(x, y, grid(1), unit),
        integer.requantize(x, grid(1e-9), unit),
        integer.reduce_mean(x, (1, 2), grid(2), unit),
        integer.average_pool(x, WINDOWS[1], grid(5), unit),
        *(integer.lookup(x, np.tanh, to, unit) for to in (Grid(2**-7), Grid(2**-15, 0, I16))),
        integer.softmax(x, -1, grid(1), unit, keep),
        integer.softmax(x, -1, grid(1), unit, mask=mask),
        integer.layer_norm(x, gain, bias, 1e-5, grid(9), unit),
        integer.rms_norm(y, gain, 1e-5, grid(9), unit),
    ]
    o.agrees([layer.value for layer in layers])
