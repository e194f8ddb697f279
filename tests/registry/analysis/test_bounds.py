"""Honest f32 code, written here in other ways than the emulator's, passes. Planted faults do not."""

from typing import get_args

import numpy as np
import pytest
import torch

from numerics import EXACT, ONE_WORD, TWO_WORDS, Approximation, Contract, DType, Tensor, WeightFormat
from registry import ops
from registry.analysis.bounds import bounds
from registry.analysis.emulation import emulate
from registry.analysis.verdict import judge
from registry.ir import Constant
from tests.support.numerics import CASES, TILES, Operands, contract

F32 = contract()
SEEDS = range(10)


@pytest.fixture
def d():
    return Operands(np.random.default_rng(0))


def passes(d, op, *results, under=F32):
    return judge(op, d.of(op), results, 1, under).within


def test_every_op_has_a_case():
    assert set(CASES) == set(get_args(ops.Op))


@pytest.mark.parametrize("kind", CASES, ids=lambda kind: kind.mnemonic)
def test_the_meaning_passes_and_one_wrong_element_does_not(d, kind):
    op = CASES[kind](d)
    results = op.evaluate(d.of(op))
    assert judge(op, d.of(op), results, 1, F32).within
    assert [bound.shape for bound in bounds(op, d.of(op), 1, F32)] == [result.shape for result in results]
    for number, result in enumerate(results):
        wrong, at = result.copy(), np.unravel_index(np.flatnonzero(np.isfinite(result))[-1], result.shape)
        if result.dtype == np.float64:
            wrong[at] += 0.2 * np.nanmax(np.abs(result))
        else:
            wrong[at] ^= True
        verdict = judge(op, d.of(op), (*results[:number], wrong, *results[number + 1 :]), 1, F32)
        assert (verdict.within, verdict.result, verdict.index) == (False, number, at)


def test_moves_and_integers_are_exact(d):
    index = d.given([2, 0], "i32")
    for op in ops.Transpose(d(3, 4), (1, 0)), ops.Gather(d(3, 4), index), ops.Scatter(d(3, 4), index, d(2, 4)):
        assert not bounds(op, d.of(op), 1, F32)[0].any()
    big = d.given([2**62], "i64")
    assert not passes(d, ops.Neg(big), np.array([-(2**62) + 1]))


def test_a_scatter_rounds_the_rows_that_it_writes_and_no_others(d):
    op = ops.Scatter(d(3, 4, dtype="f16"), d.given([1], "i32"), d(1, 4))
    (bound,) = bounds(op, d.of(op), 1, contract(operands="bf16"))
    assert bound[1].all()
    assert not bound[[0, 2]].any()


@pytest.mark.parametrize("seed", SEEDS)
def test_any_order_of_f32_sums_passes_and_f16_sums_do_not(seed):
    d = Operands(np.random.default_rng(seed))
    op = ops.Linear(d(4, 32), d(6, 32))
    x, w = d.of(op)
    terms = x[:, None] * w
    for ordered in terms, terms[..., ::-1], np.sort(terms):
        assert passes(d, op, np.cumsum(ordered, -1, np.float32)[..., -1])
    assert not passes(d, op, np.cumsum(terms, -1, np.float16)[..., -1])
    assert not passes(d, op, terms[..., :-1].sum(-1))
    assert passes(d, op, np.cumsum(terms, -1, np.float16)[..., -1], under=contract(accumulator="f16"))


def test_a_scale_and_a_floor_that_cancel_may_be_summed_apart(d):
    block = np.full(144, 0xFF, np.uint8)  # every code is 15, every sub-scale and sub-floor 63
    block[:4] = np.array([1, 15], np.float16).view(np.uint8)
    weight = Constant(Tensor((1, 256), WeightFormat.Q4_K, lambda start, stop: block[None]))
    op = ops.Linear(d(1, 256), weight)
    x, zeros = d.of(op)
    apart = np.cumsum(x * np.float32(945), -1)[:, -1:] - np.float32(945) * x.sum(-1, keepdims=True)
    assert not zeros.any()
    assert apart.any()
    assert passes(d, op, apart)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_word_where_two_are_declared(seed):
    d = Operands(np.random.default_rng(seed))
    op = ops.NormQuant(d(3, 64), None, d(64), 1e-5, TWO_WORDS)
    x, gain = d.of(op)
    norm = (x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-5))) * gain).reshape(-1, 32)
    scale = np.abs(norm).max(-1, keepdims=True) / np.float32(127)
    first = np.rint(norm / scale)
    second = np.rint((norm / scale - first) * 128)
    assert passes(d, op, ((first + second / 128) * scale).reshape(3, 64))
    assert not passes(d, op, (first * scale).reshape(3, 64))
    assert not passes(d, op, (np.trunc(norm / scale * 128) / 128 * scale).reshape(3, 64))


@pytest.mark.parametrize("size", [0, 1e-44, 1e-38, 7e4, 3e38])
def test_blocks_of_extreme_sizes(d, size):
    op = ops.Quantize(d.given(np.linspace(-1, 1, 32) * size), ONE_WORD)
    (x,) = d.of(op)
    scale = np.abs(x).max() / np.float32(127)
    assert passes(d, op, np.clip(np.rint(x / (scale or 1)), -127, 127) * scale)
    assert not passes(d, op, np.full(32, np.nan))


def test_a_function_is_held_to_its_stated_error(d):
    op = ops.Exp(d(50))
    (exact,) = op.evaluate(d.of(op))
    stated = contract(functions={"exp": Approximation(relative=1e-4)})
    assert passes(d, op, exact * (1 + 0.99e-4), under=stated)
    assert not passes(d, op, exact * (1 + 1.01e-4), under=stated)
    assert not passes(d, op, exact * (1 + 2e-7))


def test_rounding_mode_and_flushing_must_be_declared(d):
    for op, way in (
        (ops.Mul(d(500), d(500)), {"rounding": "toward_zero"}),
        (ops.Mul(d.given([1e-20]), d.given([1e-20])), {"flush_to_zero": True}),
        (ops.Mul(d.given([1e20]), d.given([1e20])), {"saturate": True}),
    ):
        results = emulate(op, d.of(op), 1, contract(**way))
        assert passes(d, op, *results, under=contract(**way))
        assert not passes(d, op, *results)


def test_f32_may_overflow_but_not_into_another_number(d):
    op = ops.Exp(d.given([100.0, 1.0]))
    assert passes(d, op, np.array([np.inf, np.e]))
    assert not passes(d, op, np.array([5.0, np.e]))
    assert not passes(d, op, np.array([np.inf, np.inf]))
    assert np.isinf(bounds(op, d.of(op), 1, F32)[0]).tolist() == [True, False]
    norm = ops.RmsNorm(d.given([[1e30, 1.0]]), d.given([1.0, 1.0]), 1e-5)
    assert passes(d, norm, np.zeros((1, 2)))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("under", [F32, contract(result="f16", saturate=True), None], ids=["f32", "saturating", "none"])
@pytest.mark.parametrize("kind", [ops.Add, ops.Linear, ops.RmsNorm, ops.NormQuant, ops.GatedLinear, ops.Softmax])
def test_nan_and_infinity_never_come_back_as_numbers(d, kind, under, poison):
    op = CASES[kind](d)
    d.values[op.operands[0]].flat[0] = poison
    results = op.evaluate(d.of(op))
    assert passes(d, op, *results, under=under)
    verdict = judge(op, d.of(op), [np.nan_to_num(result, posinf=65504) for result in results], 1, under)
    assert not verdict.within
    assert "must come through" in verdict.reason


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("sharpness", [0.1, 1, 30])
def test_attention_with_an_online_softmax(seed, sharpness):
    d = Operands(np.random.default_rng(seed), scale=sharpness)
    op = ops.DecodeAttention(*d.attending())
    queries, keys, values, start, stop = d.of(op)

    def online(early=0, rescale=True):
        out = np.zeros((4, 4, 6), np.float32)
        for row, head in np.ndindex(4, 4):
            top, total = np.float32(-np.inf), np.float32(0)
            for slot in range(start[row], stop[row] - early):
                score = queries[row, head] @ keys[slot, head // 2].astype(np.float32) * np.float32(op.scale)
                carry, top = np.exp(top - max(top, score)) if rescale else 1, max(top, score)
                total = total * carry + np.exp(score - top)
                out[row, head] = out[row, head] * carry + np.exp(score - top) * values[slot, head // 2]
            out[row, head] /= total or 1
        return out

    assert passes(d, op, online())
    assert not passes(d, op, online(early=1))
    assert not passes(d, op, online(rescale=False))
    if sharpness <= 1:  # sharper weights pick one f16 value, which f16 holds
        assert not passes(d, op, online().astype(np.float16))


def test_tiled_attention_must_read_its_operands_as_finely_as_it_says(d):
    op = ops.PrefillAttention(*d.attending())
    words = TILES["words"]
    for field in "queries", "keys_values", "weights":
        coarse = words.model_copy(update={field: getattr(words, field).model_copy(update={"words": 1})})
        assert not passes(d, op, *emulate(op, d.of(op), 1, contract(coarse)), under=contract(words))
    assert not passes(d, op, *emulate(op, d.of(op), 1, contract(TILES["f16"])))


@pytest.mark.parametrize("seed", SEEDS)
def test_torch_in_f32_passes(seed):
    d = Operands(np.random.default_rng(seed), spread=1)
    libm = contract(functions=dict.fromkeys(["exp", "tanh", "sigmoid"], Approximation(relative=3e-7, absolute=1e-37)))
    functional = torch.nn.functional
    for op, theirs in (
        (ops.Softmax(d(9, 70), 1), lambda x: x.softmax(1)),
        (ops.Activate(d(9, 70), "silu"), functional.silu),
        (ops.Activate(d(9, 70), "gelu_tanh"), lambda x: functional.gelu(x, approximate="tanh")),
        (ops.RmsNorm(d(9, 70), d(70), 1e-5), lambda x, gain: functional.rms_norm(x, (70,), gain, 1e-5)),
        (ops.LayerNorm(d(9, 70), d(70), d(70), 1e-5), lambda x, *affine: functional.layer_norm(x, (70,), *affine)),
        (ops.MatMul(d(2, 9, 300), d(300, 7)), torch.matmul),
    ):
        verdict = judge(op, d.of(op), [theirs(*map(torch.from_numpy, d.of(op))).numpy()], 1, libm)
        assert verdict.within, f"{op}: {verdict.reason}"


def test_slack_widens_only_ops_that_have_parts(d):
    loose = Contract(name="loose", fused_slack=3)
    for op, factor in (CASES[ops.LinearEpilogue](d), 3), (CASES[ops.RmsNorm](d), 3), (CASES[ops.Linear](d), 1):
        np.testing.assert_allclose(bounds(op, d.of(op), 1, loose)[0], factor * bounds(op, d.of(op), 1, F32)[0])


def test_a_class_has_its_own_arithmetic(d):
    mixed = Contract(name="mixed", classes={"product": contract(operands="bf16").default})
    for op, differs in (ops.Linear(d(2, 8), d(2, 8)), True), (ops.Add(d(8), d(8)), False):
        assert (bounds(op, d.of(op), 1, mixed)[0] > bounds(op, d.of(op), 1, F32)[0]).all() == differs


def test_with_no_contract_there_is_an_error_but_no_bound(d):
    op = ops.Neg(d.given([1.0, 2.0]))
    verdict = judge(op, d.of(op), [np.array([-1.0, -2.5])], 1, None)
    assert (verdict.within, verdict.index, verdict.error, verdict.bound) == (True, (1,), 0.5, np.inf)
    assert "no bound can be given" in verdict.reason


def test_results_of_the_wrong_shape_or_number(d):
    op = ops.Neg(d(2, 3))
    assert "shape [3], not [2, 3]" in judge(op, d.of(op), [np.zeros(3)], 1, F32).reason
    assert not passes(d, op)


@pytest.mark.parametrize("under", [EXACT, F32, contract(TILES["words"], accumulator=DType.F16)], ids=range(3))
def test_sizes_of_zero_and_scalars(d, under):
    none, edge = d.given(np.zeros(0), "i32"), d.given([0, 3], "i32")
    for op in (
        ops.Linear(d(2, 0), d(3, 0)),
        ops.Linear(d(0, 4), d(3, 4)),
        ops.Linear(d(4), d(0, 4)),
        ops.Reduce(d(2, 0), "sum", 1),
        ops.Reduce(d(2, 0), "mean", 1),
        ops.Softmax(d(2, 0), 1),
        ops.NormQuant(d(2, 0), None, d(0), 1e-5, TWO_WORDS),
        ops.Quantize(d(), ONE_WORD),
        ops.Activate(d(), "gelu"),
        ops.Scatter(d(3, 2), none, d(0, 2)),
        ops.PrefillAttention(d(0, 2, 4), d(5, 1, 4), d(5, 1, 4), none, none, 1.0),
        ops.PrefillAttention(d(2, 2, 4), d(0, 1, 4), d(0, 1, 4), edge, edge, 1.0),
        ops.PrefillAttention(d(2, 2, 0), d(5, 1, 0), d(5, 1, 4), d.given([0, 0], "i32"), edge, 1.0),
        ops.PrefillAttention(d(2, 2, 4), d(5, 1, 4), d(5, 1, 0), d.given([0, 0], "i32"), edge, 1.0),
        ops.PrefillAttention(d(2, 0, 4), d(5, 1, 4), d(5, 1, 4), d.given([0, 0], "i32"), edge, 1.0),
    ):
        assert passes(d, op, *emulate(op, d.of(op), 1, under), under=under), op
