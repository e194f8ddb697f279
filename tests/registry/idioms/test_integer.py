"""Each layer in integers against torch in float64, on the reals that its codes stand for."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from numerics import DType, FixedPoint, Tensor
from numerics.fixed_point import code_range
from registry import ops
from registry.analysis.reference import values_of
from registry.idioms import constant, integer
from registry.idioms.integer import Codes, Grid, Weights
from registry.ir import Constant, GraphError, Input, TensorType
from registry.ir.op import ops_between

I8, U8, I16 = DType.I8, DType.U8, DType.I16
UNITS = {"single": FixedPoint(), "double": FixedPoint(rounding="double"), "narrow": FixedPoint(multiplier_bits=16)}
TOSA = (
    ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Maximum | ops.Minimum | ops.Abs | ops.Where | ops.Cast | ops.Reduce
    | ops.Gather | ops.Concat | ops.Pool | ops.Rescale | ops.Table | ops.QuantizedAveragePool | ops.QuantizedLinear
    | ops.QuantizedConv | ops.QuantizedMatMul
)  # fmt: skip
WINDOW = ops.Window((3, 3), strides=(2, 2), pads=((1, 1), (1, 1)))


def spanning(reals, dtype):
    """As a min-max calibration gives it."""
    (first, last), low, high = code_range(dtype), min(0, np.min(reals)), max(0, np.max(reals))
    if dtype is I16:
        return Grid(max(-low, high, 1e-30) / last, 0, I16)
    scale = max(high - low, 1e-30) / 255
    return Grid(scale, round(first - low / scale), dtype)


class Trial:
    def __init__(self, dtype, unit):
        self.dtype, self.unit, self.known, self.random = dtype, unit, {}, np.random.default_rng(0)

    def given(self, reals, grid=None):
        grid = grid or spanning(reals, self.dtype)
        x = Input(str(len(self.known)), TensorType(np.shape(reals), grid.dtype))
        self.known[x] = grid.encode(reals)
        return Codes(x, grid), torch.tensor(grid.decode(self.known[x]))

    def normal(self, *shape, scale=1.0, mean=0.0):
        return self.given(self.random.normal(mean, scale, shape))

    def check(self, build, wanted, to=None, codes=1):
        """`build` takes the result's grid and the unit. A 16-bit multiplier may cost 16-bit results one more code."""
        to = to or spanning(wanted.numpy(), self.dtype)
        y = build(to, self.unit)

        def checked(op, operands, rows):
            assert isinstance(op, TOSA) and not op.type.dtype.is_float
            assert not hasattr(op, "beyond") or op.beyond(self.unit, 32) is None
            (result,) = op.evaluate(operands, rows)
            if isinstance(op, ops.Add | ops.Sub | ops.Mul | ops.Reduce):  # nothing wraps
                np.testing.assert_array_equal(result, op.reference([np.int64(x) for x in operands], rows))
            return [result]

        (got,) = values_of([y.value], self.known, compute=checked)
        errors = got.astype(np.int64) - to.encode(wanted.numpy())
        assert y.grid == to and got.shape == wanted.shape
        assert np.abs(errors).max() <= codes + (to.dtype is I16 and self.unit.multiplier_bits == 16)
        return errors


@pytest.fixture(params=[(I8, "single"), (I8, "double"), (U8, "narrow"), (I16, "single"), (I16, "narrow")], ids="-".join)
def t(request):
    return Trial(request.param[0], UNITS[request.param[1]])


@pytest.mark.parametrize(("idiom", "oracle"), [("add", torch.add), ("sub", torch.sub), ("mul", torch.mul)])
@pytest.mark.parametrize("scale", [1, 1e-4, 300])
def test_arithmetic(t, idiom, oracle, scale):
    (a, left), (b, right) = t.normal(50, 40, mean=1), t.normal(40, scale=scale)
    t.check(lambda *rest: getattr(integer, idiom)(a, b, *rest), oracle(left, right))


def test_a_product_of_16_bit_codes_with_zero_points_does_not_wrap():
    t = Trial(I16, FixedPoint())
    x, reals = t.given(np.linspace(0, 1, 999), Grid(1 / 65535, -32768, I16))
    t.check(lambda *rest: integer.mul(x, x, *rest), reals * reals)


@pytest.mark.parametrize("ratio", [1e-30, 1e-3, 1, 100, 2e4, 1e9, 1e30])
def test_requantizing_by_any_ratio(t, ratio):
    x, reals = t.normal(3000)
    to = replace(x.grid, scale=x.grid.scale / ratio).clamped(0, np.inf)
    t.check(lambda *rest: integer.requantize(x, *rest), reals, to)
    assert integer.requantize(x, x.grid, t.unit).value is x.value


def test_concatenation_and_constants(t):
    (a, left), reals = t.normal(3, 4), t.random.normal(0, 9, (3, 2))
    pieces = [a, integer.constant(reals)]
    t.check(lambda *rest: integer.concat(pieces, -1, *rest), torch.cat([left, torch.tensor(reals)], 1))


def test_reductions(t):
    x, reals = t.normal(2, 300, 300, 1, mean=3)
    t.check(lambda *rest: integer.reduce_mean(x, (1, -2), *rest), reals.mean((1, 2), keepdim=True))
    t.check(lambda *rest: integer.reduce_sum(x, (1,), *rest), reals.sum(1, keepdim=True))


@pytest.mark.parametrize("padding", [False, True])
def test_pools(t, padding):
    x, reals = t.normal(2, 9, 8, 5)
    image = reals.permute(0, 3, 1, 2)
    means = F.avg_pool2d(image, 3, 2, 1, count_include_pad=padding).permute(0, 2, 3, 1)
    for to in None, x.grid.clamped(0, 1):
        t.check(lambda *rest: integer.average_pool(x, WINDOW, *rest, padding), means, to)
    t.check(lambda *_: integer.max_pool(x, WINDOW), F.max_pool2d(image, 3, 2, 1).permute(0, 2, 3, 1), x.grid, codes=0)


@pytest.mark.parametrize("function", [F.gelu, torch.tanh, torch.sigmoid, F.silu, torch.exp])
@pytest.mark.parametrize("dtype", [I8, U8, I16])
def test_a_function_by_table(t, function, dtype):
    x, reals = t.given(np.linspace(-5, 4, 20_000))
    to, codes = spanning(function(reals).numpy(), dtype), (t.dtype is I16) * (2 if function is torch.exp else 1)
    t.check(
        lambda *rest: integer.lookup(x, lambda v: function(torch.tensor(v)).numpy(), *rest), function(reals), to, codes
    )


def weights(t, shape, bits=8, block=0, zeros=False):
    factors = (*shape[:-1], -(-shape[-1] // block)) if block else shape[:1]
    limits = code_range(I8, bits)
    codes, zero = t.random.integers(*limits, shape, np.int8), t.random.integers(*limits, factors) * zeros
    scale = t.random.uniform(0.001, 0.01, factors)

    def spread(each):
        return each.repeat(block, -1)[..., : shape[-1]] if block else each.reshape(-1, *[1] * (len(shape) - 1))

    return Weights(constant(codes), scale, zero, block, bits), torch.tensor((codes - spread(zero)) * spread(scale))


@pytest.mark.parametrize("kind", [{}, {"zeros": True}, {"bits": 4}, {"bits": 4, "block": 16, "zeros": True}], ids=str)
def test_layers(t, kind):
    (x, reals), bias, wide = t.normal(2, 7, 6, 40), t.random.normal(size=8), 1 + (t.dtype is I16)
    w, values = weights(t, (8, 40), **kind)
    t.check(lambda *rest: integer.linear(x, w, bias, *rest), F.linear(reals, values, torch.tensor(bias)), codes=wide)
    w, values = weights(t, (8, 3, 3, 20), **kind)
    wanted = F.conv2d(reals.permute(0, 3, 1, 2), values.permute(0, 3, 1, 2), torch.tensor(bias), 2, 1, groups=2)
    t.check(lambda *rest: integer.conv(x, w, bias, WINDOW, *rest), wanted.permute(0, 2, 3, 1), codes=wide)


def test_a_matmul_of_activations(t):
    (a, left), (b, right) = t.normal(2, 3, 9, 64, mean=1), t.normal(3, 64, 5)
    t.check(lambda *rest: integer.matmul(a, b, *rest, 0.125), left @ right / 8)


def test_a_dead_channel_keeps_its_bias_and_32_bit_sums():
    t = Trial(I8, FixedPoint())
    (x, reals), (w, values), bias = t.normal(9, 40), weights(t, (3, 40), zeros=True), np.array([1.0, -2, 0.5])
    fade = np.array([1, 1e-12, 1])
    w, wanted = (
        replace(w, scale=w.scale * fade),
        F.linear(reals, values * torch.tensor(fade)[:, None], torch.tensor(bias)),
    )
    t.check(lambda *rest: integer.linear(x, w, bias, *rest), wanted)
    assert integer.sums(x, w, bias)[0].type.dtype is DType.I32


def test_building_a_layer_reads_no_weight_and_makes_equal_constants():
    unread = Constant(Tensor.computed((64, 128), DType.F32, lambda: 1 / 0))
    w = Weights(ops.Cast(unread, I8), ops.Reshape(ops.Reduce(ops.Abs(unread), "max", 1), (64,)))
    x, _ = Trial(I8, FixedPoint()).normal(2, 128)
    one, other = (integer.linear(x, w, np.ones(64), Grid(1), FixedPoint()).value for _ in range(2))
    assert all(op.beyond(FixedPoint(), 32) is None for op in ops_between([x.value], [one]))
    assert one.multiplier.tensor == other.multiplier.tensor != other.shift.tensor


def rows(t, width):
    """Normal ones of several spreads, then one peak over a flat floor at each depth, then a flat one."""
    scattered = t.random.normal(size=(24, width)) * np.geomspace(1e-3, 4, 24)[:, None]
    peaked = np.where(np.arange(width) == 0, 8.0, np.linspace(-12, 8, 16)[:, None])
    return np.vstack([scattered, peaked])


@pytest.mark.parametrize("width", [1, 7, 3000])
def test_softmax(t, width):
    x, reals = t.given(rows(t, width))
    t.check(lambda *rest: integer.softmax(x, -1, *rest), reals.softmax(-1))
    t.check(lambda *rest: integer.softmax(x, 0, *rest), reals.softmax(0))


def test_softmax_of_small_probabilities(t):
    x, reals = t.normal(9, 300, scale=0.5)
    t.check(lambda *rest: integer.softmax(x, 1, *rest), reals.softmax(1))


@pytest.mark.parametrize("masked", [-3.4e38, -1e9, -1e4, -30, -2])
def test_a_huge_mask_wrecks_nothing(t, masked):
    (x, reals), hidden = t.normal(2, 40, 33, scale=4), np.triu(np.ones((40, 33)), 1)
    mask, added = t.given(hidden * masked)
    t.check(lambda *rest: integer.softmax(x, -1, *rest, mask=mask), (reals + added).softmax(-1))


def test_a_boolean_mask(t):
    (x, reals), keep = t.normal(40, 33, scale=30), np.tril(np.ones((40, 33), bool), -1)
    wanted = reals.masked_fill(torch.tensor(~keep), -np.inf).softmax(-1).nan_to_num()
    errors = t.check(lambda *rest: integer.softmax(x, -1, *rest, keep=constant(keep)), wanted)
    assert not errors[~keep].any()


@pytest.mark.parametrize("width", [2, 384, 2048])
@pytest.mark.parametrize(("eps", "scale"), [(1e-12, 1), (1e-5, 1), (1e-5, 1e-3), (1e-5, 1e-7)])
def test_norms(t, width, eps, scale):
    x, reals = t.given(rows(t, width) * scale)
    gain, bias = t.random.normal(size=(2, width))
    wanted = F.layer_norm(reals, [width], torch.tensor(gain), torch.tensor(bias), eps)
    t.check(lambda *rest: integer.layer_norm(x, gain, constant(bias), eps, *rest), wanted)
    if scale > 1e-7:
        t.check(lambda *rest: integer.rms_norm(x, None, eps, *rest), F.rms_norm(reals, [width], None, eps))


def test_a_row_too_long_for_its_sums_is_refused():
    x = Codes(Input("x", TensorType((1, 40_000), I16)), Grid(1, 0, I16))
    with pytest.raises(GraphError, match="takes rows of up to 32,768, not 40,000"):
        integer.layer_norm(x, None, None, 1e-5, Grid(1), FixedPoint())
