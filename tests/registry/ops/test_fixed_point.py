"""The integer ops by themselves. tests/oracles/test_tosa.py holds them to Arm's reference model."""

from fractions import Fraction

import numpy as np
import pytest

from numerics import ShimsError
from numerics.fixed_point import multiplier_and_shift
from registry import ops
from registry.analysis.reference import values_of
from registry.idioms import constant
from registry.ir import ClassId, GraphError, RunError
from registry.ir.op import ops_between
from shims import Arithmetic, Contract, Decompose, FixedPoint, GraphBuilder, Native, Refuse, plan
from shims.runtime.link import HostLink
from shims.tools.conform.draw import Draw
from shims.tools.conform.generators import generators_of
from tests.support.graphs import Scripted

NEW = (ClassId.QUANTIZED_PRODUCT, ClassId.FIXED_POINT)


@pytest.mark.parametrize("cls", NEW)
def test_a_decomposition_gives_the_same_bits_with_no_float(cls):
    def by_parts(op, operands, rows):
        assert not op.type.dtype.is_float
        if op.cls not in NEW:
            return op.evaluate(operands, rows)
        return values_of(op.parts(), dict(zip(op.operands, operands, strict=True)), rows, by_parts)

    for number, generator in enumerate(generators_of(cls, list)):
        for situation in (each for each in generator.situations if each.name != "large sizes"):
            d = Draw(situation, np.random.default_rng(number))
            op = generator.build(d)
            (whole,), (parts,) = values_of([op], d.known, d.count), values_of([op], d.known, d.count, by_parts)
            np.testing.assert_array_equal(parts, whole, f"{op!r}, {situation.name}", strict=True)


@pytest.mark.parametrize("bits", [16, 32])
def test_a_multiplier_uses_all_its_bits(bits):
    scales = [*2 ** np.random.default_rng(0).uniform(-30, 12, 200), 1, 0.5, 1 - 2**-40, 2**12 - 1e-9]
    for scale, multiplier, shift in zip(scales, *multiplier_and_shift(scales, bits), strict=True):
        assert 2 ** (bits - 2) <= multiplier < 2 ** (bits - 1) and 2 <= shift <= 62
        assert abs(Fraction(scale) * 2 ** int(shift) - int(multiplier)) <= 0.5
    assert multiplier_and_shift([0, 2.0**-60, 1e-300], bits)[0].tolist() == [0, 4, 0]


@pytest.mark.parametrize("scale", [-1, np.nan, np.inf, 2.0**29])
def test_a_scale_that_no_multiplier_gives_is_refused(scale):
    with pytest.raises(ShimsError, match="a 32-bit multiplier gives scales from 0 to below 536,870,912"):
        multiplier_and_shift([1, scale])


def rescale(x, scale=0.25, bits=32, dtype="i8", **fields):
    return ops.Rescale(x, *map(constant, multiplier_and_shift([scale], bits)), dtype, **fields)


def test_the_two_roundings_differ_on_ties_and_next_to_them():
    x = constant(np.int32([-6, -5, -2, 1, 2, 5, 6]))
    assert values_of([rescale(x)], {})[0].tolist() == [-1, -1, 0, 0, 1, 1, 2]
    assert values_of([rescale(x, rounding="double")], {})[0].tolist() == [-2, -1, -1, 1, 1, 2, 2]


def product(x="i8", k=4, bias=None, **fields):
    bias = None if bias is None else constant(np.int32([bias]))
    return ops.QuantizedLinear(GraphBuilder().input("x", (2, k), x), constant(np.ones((1, k), np.int8)), bias, **fields)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: product("i16", 512), "a sum of 512 products may overflow 32 bits: ask for i64"),
        (lambda: product(bias=2**31 - 9), "may overflow 32 bits"),
        (lambda: product("f32"), "needs integers"),
        (lambda: product(x_zero=128), "x_zero must be from -128 to 127"),
        (lambda: product(weight_step=constant(np.int8([[1, 2, 3]])), block=2), r"must broadcast to \[1, 2\]"),
        (lambda: rescale(product(dtype="i64")), "48-bit sums take an i16 multiplier"),
        (lambda: rescale(product(), bits=16, rounding="double"), "double rounding takes an i32 multiplier"),
        (lambda: rescale(product(), low=5, high=4), "-128 <= low <= high <= 127"),
        (lambda: ops.Table(rescale(product()), constant(np.zeros(255, np.int8))), r"a table of i8\[256\]"),
        (
            lambda: ops.QuantizedAveragePool(constant(np.int8([[[1]]])), ops.Window((1,), pads=((1, 0),))),
            "nothing but padding",
        ),
    ],
)
def test_what_could_go_wrong_cannot_be_built(build, message):
    with pytest.raises(GraphError, match=message):
        build()


def test_a_weight_too_wide_for_its_bits_is_an_error():
    op = ops.QuantizedLinear(constant(np.int8([[1]])), constant(np.int8([[8]])), weight_bits=4)
    with pytest.raises(RunError, match="the code 8 does not fit a weight of 4 bits"):
        values_of([op], {})


class Npu(Scripted):
    """Runs every class. `unknown` meets those that are newer than the release."""

    def __init__(self, unknown=lambda cls: Native(), **contract):
        super().__init__()
        self.unknown, self.declared = unknown, Contract(name="npu", **contract)

    def supports(self, cls):
        return self.unknown(cls) if cls.added else Decompose() if cls.kind == "fused" else Native()

    def numerics(self):
        return self.declared


def layer(x="i8", bits=32, rounding="single", weight_bits=8):
    b = GraphBuilder()
    weight, sums = constant(np.arange(-8, 8, dtype=np.int8).repeat(64).reshape(4, 256)), "i64" if x == "i16" else "i32"
    y = ops.QuantizedLinear(b.input("x", (2, 256), x), weight, weight_bits=weight_bits, dtype=sums)
    y = rescale(y, 1 / 3, bits, "i16", rounding=rounding)
    return b.build({"y": ops.Table(y, constant(np.arange(513, dtype=np.int16)))})


def reasons(graph, chip):
    made, x = plan(graph, chip), np.full((2, 256), -3)
    np.testing.assert_array_equal(made.run({"x": x})["y"], values_of([graph.outputs["y"]], {graph.inputs[0]: x})[0])
    return [decision.reason for decision in made.decisions if decision.outcome == "decomposed"]


@pytest.mark.parametrize(
    ("graph", "unit", "reason"),
    [
        (layer(), FixedPoint(multiplier_bits=16), "its contract's multipliers have 16 bits, not 32"),
        (layer(), FixedPoint(rounding="double"), "its contract's rescale has double rounding, not single"),
        (layer(), FixedPoint(table_bits=8), "its contract's tables have 8 bits, not 16"),
        (layer("i16", 16), FixedPoint(rounding="double"), None),
    ],
)
def test_an_op_beyond_the_contract_is_decomposed(graph, unit, reason):
    assert reasons(graph, Npu(fixed_point=unit)) == ([reason] if reason else [])


def test_sums_that_could_overflow_the_chip_are_decomposed():
    narrow = Npu(fixed_point=FixedPoint(), default=Arithmetic(integer_bits=20))
    assert reasons(layer(), narrow)[0] == "a sum of 256 products may overflow its contract's 20 bits"
    assert "40 bits" in product("i16", 2**18, dtype="i64").beyond(FixedPoint(wide_bits=40), 32)


@pytest.mark.parametrize("unknown", [lambda cls: Refuse("unknown"), lambda cls: {}[cls], lambda cls: None])
def test_a_chip_of_the_release_gets_only_ops_that_it_knows(unknown):
    assert len(reasons(layer(), Npu(unknown))) == 3
    assert not any(op.cls.added for op in plan(layer(), Npu(unknown)).graph.ops)


def test_kernels_that_claim_every_class_are_given_none_of_these_ops_unasked():
    class Eager(HostLink):
        def lowers(self, cls):
            return cls.added

    chip = Npu()
    chip.link = Eager
    assert "its contract has no fixed_point, so its kernels may not know rescale" in reasons(layer(), chip)


def test_narrow_weights_count_at_their_true_size():
    whole, half = (plan(layer(weight_bits=bits), Npu(fixed_point=FixedPoint())).memory.weights for bits in (8, 4))
    assert whole - half == 4 * 256 // 2


def test_bytes_decompose_to_the_matmul_that_older_chips_have():
    op = product(x_zero=3, weight_zero=constant(np.int8([[1]])))
    assert sum(isinstance(part, ops.IntLinear) for part in ops_between(op.operands, op.parts())) == 1
