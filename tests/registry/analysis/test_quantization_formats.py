"""The bounds of scaled floats and of sparsity: true, and tight enough to catch a wrong quantizer."""

import numpy as np
import pytest

from numerics import MXFP4, MXFP8, NVFP4, AttentionNumerics, DType, QuantFormat, Rounding
from registry import ops
from registry.analysis.emulation import emulate
from registry.analysis.verdict import judge
from tests.support.numerics import SCALED_FLOATS, SPARSE, Operands, contract, random_contract

SIZES = [(1, 0), (1, 2), (1e-6, 2), (200, 1), (1e-38, 3), (1e18, 3), (1e37, 1)]
NARROW = ["tf32", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m1", "e2m3", "e3m2"]


def assert_within(op, d, under, seed):
    operands = d.of(op)
    if seed % 4 == 0:
        operands[0].flat[d.rng.integers(operands[0].size)] = d.rng.choice([np.nan, np.inf, -np.inf, 0])
    verdict = judge(op, operands, emulate(op, operands, 1, under), 1, under)
    assert verdict.within, f"seed {seed}, {op.mnemonic}, {under}: {verdict.reason}"


def drawn(seed):
    rng = np.random.default_rng(seed)
    return Operands(rng, DType(rng.choice(["f32", "f32", "f16", "bf16", "f64"])), *SIZES[seed % len(SIZES)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", [*SCALED_FLOATS, *SPARSE], ids=str)
def test_emulation_lies_within_the_bounds(format):
    for seed in range(60):
        d = drawn(seed)
        for op in ops.Quantize(d(6, 43), format), ops.NormQuant(d(6, 43), None, d(43), 1e-5, format):
            assert_within(op, d, random_contract(d.rng), seed)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", NARROW)
def test_so_does_that_of_a_chip_that_computes_in_a_narrow_type(dtype):
    for seed in range(40):
        d, under = drawn(seed), random_contract(np.random.default_rng(seed))
        sums = dtype if seed == 1 else "f32"  # each narrow accumulator takes a kernel to compile
        narrow = under.default.model_copy(update={("operands", "result")[seed % 2]: dtype, "accumulator": sums})
        under = under.model_copy(update={"default": narrow})
        for op in ops.Linear(d(3, 20), d(4, 20)), ops.Softmax(d(3, 9), 1), ops.Cast(d(3, 9), DType(dtype)):
            assert_within(op, d, under, seed)


@pytest.mark.parametrize("format", [MXFP4, MXFP8, QuantFormat(element="e4m3", scale_by="row")], ids=str)
def test_and_that_of_attention_in_tiles_of_scaled_floats(format):
    tiles = AttentionNumerics(queries=format, keys_values=format, weights=format, key_tile=4)
    for seed in range(30):
        d = Operands(np.random.default_rng(seed), DType.F32, *SIZES[seed % 3])
        assert_within(ops.PrefillAttention(*d.attending()), d, contract(tiles), seed)


def truncated(format, x):
    _, scales, above = format.split(x)
    return Rounding(format.element, toward_zero=True)(x / scales / above) * scales * above


def with_the_next_scale(format, x):
    _, scales, above = format.split(x)
    return format.element.round(x / (2 * scales * above)) * 2 * scales * above


def in_longer_blocks(format, x):
    return format.model_copy(update={"block": 2 * format.block}).round(x)


def with_ties_away_from_zero(format, x):
    return format.round(x * (1 + 2.0**-20))


@pytest.mark.parametrize(
    ("format", "wrong"),
    [
        *((format, truncated) for format in SCALED_FLOATS),
        *((format, wrong) for format in (MXFP4, NVFP4) for wrong in (with_the_next_scale, in_longer_blocks)),
        (MXFP8, with_the_next_scale),
        (MXFP8, with_ties_away_from_zero),
        *((format, lambda format, x: format.dense.round(x) if format.dense else x) for format in SPARSE),
        (SPARSE[0], lambda format, x: format.round(x.T).T),
        *((format, lambda format, x: np.nan_to_num(format.round(x))) for format in (MXFP4, NVFP4, SPARSE[0])),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_a_wrong_quantizer_is_caught(format, wrong):
    d = Operands(np.random.default_rng(0))
    x = DType.BF16.round(d.rng.standard_normal((16, 64))).astype(np.float32)
    op, under = ops.Quantize(d.given(x), format), contract()
    if np.array_equal(wrong(format, x), format.round(x)):  # it errs only on what is not finite
        x[0, 3] = np.nan
    assert judge(op, [x], [format.round(x)], 1, under).within
    assert not judge(op, [x], [wrong(format, x)], 1, under).within


def test_sparsity_may_keep_either_of_equal_values():
    d, x = Operands(np.random.default_rng(0)), np.float32([3, 1, -1, 0.5])
    op = ops.Quantize(d.given(x), SPARSE[0])
    assert judge(op, [x], [np.float32([3, 0, -1, 0])], 1, contract()).within
    assert not judge(op, [x], [np.float32([3, 0, 0, 0.5])], 1, contract()).within


def test_values_that_are_only_sparse_are_rounded_as_plain_operands_are():
    d, x = Operands(np.random.default_rng(0)), np.float32([[257, 0, 0, 1]])
    op = ops.Linear(ops.Quantize(d.given(x), SPARSE[0]), d.given([[1, 1, 1, 0]]))
    assert emulate(op, [x, np.float32([[1, 1, 1, 0]])], 1, contract(operands="bf16"))[0].tolist() == [[256]]
