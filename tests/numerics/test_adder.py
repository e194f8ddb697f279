"""`Arithmetic.dot` and the kernels behind it, against measurements, against mmasim, and against exact fractions."""

import math
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from mmasim.nv_ptx import MMA, WGMMA, MMABlockScale

from numerics import MXFP8, Adder, Arithmetic, Contract, DType, QuantFormat, Rounding, ShimsError, loops
from numerics.adder import columns, matmul
from numerics.factors import Factor
from registry import ops
from registry.analysis.verdict import judge
from shims.chips.tensor_core import ADDERS
from tests.support.adders import gpu, random_arithmetic, under
from tests.support.numerics import Operands

UNITS = [(name, operands) for name, types in ADDERS.items() for operands in types]
TORCH = {"f16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
measured = pytest.mark.skipif("SHIMS_SILICON" not in os.environ, reason="SHIMS_SILICON names no folder of measurements")


def rows_of(name, operands):
    return dict(np.load(Path(os.environ["SHIMS_SILICON"]) / f"{name}_{operands}.npz"))


def assert_same_bits(got, wanted):
    got, wanted = (np.where(np.isnan(x), np.float32("nan"), np.asarray(x, np.float32)) for x in (got, wanted))
    np.testing.assert_array_equal(got.view(np.uint32), wanted.view(np.uint32))


@measured
@pytest.mark.parametrize(("name", "operands"), UNITS)
def test_every_measured_row_bit_for_bit(name, operands):
    rows = rows_of(name, operands)
    assert_same_bits(gpu(name, operands).dot(rows["a"], rows["b"], rows["c"]), rows["d"])
    if operands == "f16":
        assert_same_bits(gpu(name, operands, "f16").dot(rows["a"], rows["b"], rows["c"]), rows["d16"])


def judged(rows, arithmetic, result="d"):
    """As a batch of matmuls with one sum each. `c` is the residual of an epilogue, or else the first term."""
    d, a, b, c = Operands(None), rows["a"], rows["b"], rows["c"]
    if c.any():
        a, b = np.column_stack([c, a]), np.column_stack([np.ones_like(c), b])
        arithmetic = arithmetic.model_copy(update={"operands": "f32"})
    op = ops.MatMul(d.given(a[:, None]), d.given(b[..., None]))
    return judge(op, d.of(op), [rows[result].reshape(-1, 1, 1)], 1, under(arithmetic))


@measured
@pytest.mark.parametrize(("name", "operands"), UNITS)
def test_measured_rows_pass_their_own_contract(name, operands):
    rows, d = rows_of(name, operands), Operands(None)
    verdict = judged(rows, gpu(name, operands))
    assert verdict.within and verdict.detects < 0.01, verdict
    op = ops.LinearEpilogue(d.given(rows["a"][:1]), d.given(rows["b"][:1]), d.given(rows["c"][:1]), None)
    for a, b, c, result in zip(*(rows[key][:50] for key in "abcd"), strict=True):
        assert judge(op, [a[None], b[None], c[None]], [result.reshape(1, 1)], 1, under(gpu(name, operands))).within


@measured
@pytest.mark.parametrize("operands", ["e4m3", "e5m2"])
def test_an_h100s_fp8_rows_are_exact_sums_and_no_ieee_ones(operands):
    rows = rows_of("h100", operands)
    assert judged(rows, gpu("h100", operands, exact=True)).within
    assert judged(rows, gpu("ada", operands, exact=True)).failed == "exact sums"
    assert judged(rows, Arithmetic(operands=operands)).failed == "worst case"


def simulated(name, operands, accumulator):
    k = {"tf32": 8, "e4m3": 32, "e5m2": 32}.get(operands, 16)
    types = f"{accumulator}.{operands}.{operands}"
    if name == "h100":
        return WGMMA("Hopper", f"m64n8k{k}.{types}")
    shape, architecture = ("m8n8k4", "Volta") if name == "v100" else (f"m16n8k{k}", "Ada Lovelace")
    return MMA("Ampere" if name == "a100" else architecture, f"{shape}.{types}.{accumulator}")


def awkward(rng, dtype, shape):
    """Each row lies about a binade of its own, from subnormal to the largest. Some hold zeros, infinities or NaN."""
    least, most = dtype.floats.least_exponent - dtype.floats.fraction_bits, dtype.floats.greatest_exponent
    centres = rng.choice([least, least // 2 - 4, least // 2, 0, 0, most // 2, most], (shape[0], 1))
    x = rng.standard_normal(shape) * 2.0 ** (centres + rng.integers(-3, 3, shape))
    x = np.clip(x, -dtype.largest, dtype.largest) * (rng.random(shape) < rng.choice([1, 1, 0.5, 0], (shape[0], 1)))
    special = rng.random(shape) < 0.1 / shape[1]
    return dtype.round(np.where(special, rng.choice([np.inf, -np.inf, np.nan], shape), x)).astype(np.float32)


@pytest.mark.parametrize(("name", "operands"), UNITS)
def test_against_mmasim(name, operands):
    rng = np.random.default_rng(0)
    for accumulator in ("f32", "f16")[: 1 + (operands not in ("bf16", "tf32"))]:
        for terms in 3, 32, 101:
            a, b = (awkward(rng, DType(operands), (600, terms)) for _ in "ab")
            c = awkward(rng, DType(accumulator), (600, 1))[:, 0]
            types = zip((a, b, c), (operands, operands, accumulator), strict=True)
            given = (torch.from_numpy(x).to(TORCH.get(dtype, torch.float32)) for x, dtype in types)
            wanted = simulated(name, operands, accumulator).dpa(*given).float().numpy()
            assert_same_bits(gpu(name, operands, accumulator).dot(a, b, c), wanted)


def test_mx_scales_go_into_the_adder_as_in_mmasims_blackwell():
    rng, arithmetic = np.random.default_rng(0), Arithmetic(adder=Adder(terms=32, fraction_bits=25))
    a, b = (MXFP8.round(rng.standard_normal((n, 96)) * 2.0 ** rng.integers(-20, 9, (n, 96))) for n in (16, 8))
    unit = MMABlockScale("RTX Blackwell", "m16n8k32.kind::mxf8f6f4.block32.f32.e4m3.e4m3.f32.ue8m0")
    wanted = torch.zeros(16, 8)
    for start in range(0, 96, 32):
        (x, x_scales, _), (y, y_scales, _) = (MXFP8.split(each[:, start : start + 32]) for each in (a, b))
        elements = (torch.tensor(each).float().to(torch.float8_e4m3fn) for each in (x, y.T))
        scales = (torch.tensor(each).float().to(torch.float8_e8m0fnu) for each in (x_scales[:, :1], y_scales[:, :1].T))
        wanted = unit(*elements, wanted, *scales)
    assert_same_bits(matmul(*(Factor.of(x, MXFP8, Rounding(DType.F32)) for x in (a, b)), arithmetic), wanted.numpy())


@pytest.mark.parametrize("scale_by", ["tensor", "row", "block", "tile"])
def test_an_f32_scale_multiplies_the_sum_of_the_elements_that_share_it(scale_by):
    rng, format, arithmetic = (
        np.random.default_rng(0),
        QuantFormat(element="e4m3", scale_by=scale_by, block=64),
        gpu("h100", "e4m3"),
    )
    a, b = (format.round(rng.standard_normal((n, 160)) * 1e4) for n in (3, 70))
    (x, x_scales, _), (y, y_scales, _) = format.split(a), format.split(b)
    x_scales, y_scales = np.broadcast_to(x_scales, x.shape), np.broadcast_to(y_scales, y.shape)
    wanted, run = np.zeros((3, 70), np.float32), 64 if scale_by in ("block", "tile") else 160
    for k in range(0, 160, run):
        sums = arithmetic.dot(x[:, None, k : k + run], y[:, k : k + run])
        wanted = (wanted + sums * np.outer(x_scales[:, k].astype(float), y_scales[:, k])).astype(np.float32)
    assert_same_bits(matmul(*(Factor.of(x, format, Rounding(DType.F32)) for x in (a, b)), arithmetic), wanted)


def test_promotion_adds_the_adders_sums_in_f32():
    rng = np.random.default_rng(0)
    a, b, c = rng.standard_normal((50, 300)), rng.standard_normal((50, 300)), rng.standard_normal(50, np.float32)
    wanted = sum((gpu("h100", "e4m3").dot(a[:, k : k + 128], b[:, k : k + 128]) for k in (0, 128, 256)), c)
    assert_same_bits(gpu("h100", "e4m3", promote_every=128).dot(a, b, c), wanted)


@pytest.mark.parametrize("seed", range(60))
def test_whole_panels_give_the_bits_of_single_sums(seed):
    """Single sums take the general path. Here, rows of ordinary size take the fast one if the adder can."""
    rng = np.random.default_rng(seed)
    arithmetic = random_arithmetic(rng) if seed >= len(UNITS) else gpu(*UNITS[seed])
    terms, to = rng.integers(1, 150), Rounding.of(arithmetic, arithmetic.operands)
    a, b = (rng.standard_normal((n, terms)) * 2.0 ** rng.integers(-9, 3, (n, terms)) for n in (40, 70))
    a[:8], b[-1:] = awkward(rng, to.dtype, (8, terms)), awkward(rng, to.dtype, (1, terms))
    a[8], a[9], b[0] = 0, 2 - 2 * to.dtype.unit_roundoff, 2 - 2 * to.dtype.unit_roundoff  # the largest sum of a group
    start = Rounding.of(arithmetic, arithmetic.accumulator)(rng.standard_normal((40, 70)) * (seed % 2))
    got = matmul(Factor.plain(a, to), Factor.plain(b, to), arithmetic, start)
    assert_same_bits(got, arithmetic.dot(a[:, None], b, start))


def test_threads_and_a_forked_child_get_the_same_sums(monkeypatch):
    rng, arithmetic = np.random.default_rng(0), gpu("h100", "f16")
    a, b = (Factor.plain(rng.standard_normal((n, 64)), Rounding(DType.F16)) for n in (70, 200))
    wanted, weight = matmul(a, b, arithmetic), columns(b)
    monkeypatch.setattr(loops, "_TERMS_A_THREAD", 1)
    monkeypatch.setattr(loops, "_cores", lambda: 3)
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(matmul, a, weight, arithmetic) for _ in range(40)]
        if not (child := os.fork()):
            try:
                os._exit(int(not np.array_equal(matmul(a, weight, arithmetic), wanted)))
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert all(np.array_equal(run.result(), wanted) for run in runs)


def rounded(x, dtype, toward_zero):
    if not x:
        return x
    exponent = x.numerator.bit_length() - x.denominator.bit_length()
    exponent -= abs(x) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, dtype.floats.least_exponent) - dtype.floats.fraction_bits)
    return (math.trunc if toward_zero else round)(x / step) * step


@pytest.mark.parametrize("rounding", ["nearest_even", "toward_zero"])
@pytest.mark.parametrize("accumulator", ["f32", "f16", "bf16"])
def test_without_an_adder_each_term_is_one_fused_multiply_add(accumulator, rounding):
    rng, dtype = np.random.default_rng(0), DType(accumulator)
    a, b = ((rng.standard_normal((40, 6)) * 2.0 ** rng.integers(-40, 2, (40, 6))).astype(np.float32) for _ in "ab")
    a[0], b[0] = (
        [1, 1 + 2**-23, 0, 0, 0, 0],
        [1 + 2 * dtype.unit_roundoff, dtype.unit_roundoff * (1 - 2**-23), 0, 0, 0, 0],
    )
    got = Arithmetic(accumulator=accumulator, rounding=rounding).dot(a, b)
    for left, right, result in zip(a.tolist(), b.tolist(), got.tolist(), strict=True):
        wanted = Fraction()
        for x, y in zip(left, right, strict=True):
            wanted = rounded(wanted + Fraction(x) * Fraction(y), dtype, rounding == "toward_zero")
        assert result == wanted


@pytest.mark.parametrize("arithmetic", [Arithmetic(), gpu("a100", "f16")], ids=["ieee", "adder"])
def test_shapes(arithmetic):
    assert arithmetic.dot([1, 2], [3, 4], 5) == 16
    assert arithmetic.dot([], [], 5) == 5
    assert arithmetic.dot(np.ones((0, 3)), np.ones(3)).shape == (0,)
    a, b, c = np.arange(6).reshape(2, 1, 3), np.arange(24)[::2].reshape(4, 3), np.arange(5).reshape(5, 1, 1)
    np.testing.assert_array_equal(arithmetic.dot(a, b, c), (a * b).sum(-1) + c)
    for given, message in [
        (([1, 2], [1, 2, 3]), r"equally long; a is \[2\], b is \[3\]"),
        ((1, 2), "equally long"),
        ((a, b, [1, 2, 3]), "must broadcast"),
        ((["x"], [1]), "a must hold real numbers"),
        (([1], [1j]), "b must hold real numbers"),
        (([[1], [1, 2]], [1]), "a is not an array"),
    ]:
        with pytest.raises(ShimsError, match=message):
            arithmetic.dot(*given)


def test_saturation_and_flushing():
    plain = gpu("h100", "f16", "f16")
    a, b = [[300, 300], [2**-8, 0], [np.inf, 1]], [[300, 1], [2**-8, 0], [1, 1]]
    assert plain.dot(a, b).tolist() == [np.inf, 2**-16, np.inf]
    assert plain.model_copy(update={"saturate": True, "flush_to_zero": True}).dot(a, b).tolist() == [65504, 0, np.inf]


@pytest.mark.parametrize(
    ("arithmetic", "settings", "message"),
    [
        ({}, {"terms": 0}, "terms cannot be 0"),
        ({}, {"fraction_bits": 41}, "less than or equal to 40"),
        ({}, {"result_bits": True}, "takes a number"),
        ({}, {"promote_every": 6}, "no multiple of the 4 terms"),
        ({}, {"rounding": "up"}, "toward_zero"),
        ({"accumulator": "f16"}, {"result_bits": 13}, "f16 holds only 10"),
        ({"operands": "f64"}, {}, "f32 or narrower"),
    ],
)
def test_nonsense_is_refused(arithmetic, settings, message):
    with pytest.raises(ShimsError, match=message):
        Arithmetic(adder=Adder(**{"terms": 4, "fraction_bits": 23} | settings), **arithmetic)


def test_a_contract_with_an_adder_is_stored_and_read_back():
    contract = under(gpu("h100", "e4m3", promote_every=128, exact=True))
    assert Contract.model_validate_json(contract.model_dump_json()) == pickle.loads(pickle.dumps(contract)) == contract
