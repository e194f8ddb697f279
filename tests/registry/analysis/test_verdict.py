"""The tests of likely errors pass honest sums of any order on hard data, and fail small faults at real sizes."""

import numpy as np
import pytest

from registry.analysis.verdict import judge
from shims import Contract, ops
from tests.support.sums import DATA, NEAREST, ORDERS, attention, attention_op, false_alarms, linear, on, online


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def product(terms, rows=2, columns=32):
    operands = normal(rows, terms), normal(columns, terms)
    return on(ops.Linear, *operands), operands


@pytest.mark.parametrize("seed", range(16))
def test_no_honest_order_raises_an_alarm(seed):
    assert list(false_alarms(seed, most_terms=8192)) == []


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("value", [0.1, 1 / 3, 0.7])
def test_nor_on_flat_data_where_errors_add_up(order, value):
    add, contract = ORDERS[order]
    operands = np.ones((2, 32768), np.float32), np.full((3, 32768), value, np.float32)
    assert judge(on(ops.Linear, *operands), operands, [linear(*operands, add)], 1, contract).within


@pytest.mark.parametrize("slope", [2.0**-power for power in (8, 11, 13, 14)])
def test_nor_on_a_ramp_where_an_online_softmax_rescales_alike_at_each_key(slope):
    x = np.float32([np.arange(8192) * slope])
    top, total, _ = online(x[0], x[0])
    assert judge(on(ops.Softmax, x, axis=1), [x], [np.exp(x - top) / total], 1, NEAREST).within

    x[0, 0] = x[0, -1] + 0.5  # which hides the ramp, but not from the second half of a split
    v = np.linspace(-1, 1, 8192, dtype=np.float32)[:, None] * normal(40)
    (top, total, mixed), (late_top, late_total, late_mixed) = map(online, np.split(x[0], 2), np.split(v, 2))
    share = np.exp(late_top - top)
    got = (mixed + share * late_mixed) / (total + share * late_total)
    assert judge(*attention_op(np.float32([[1]]), x.T, v), [got[None, None]], 1, NEAREST).within


def test_nor_where_a_bias_hides_that_the_sums_are_all_the_same():
    for rng in map(np.random.default_rng, range(40)):
        x, weight, bias = np.float32(rng.random((1, 4096))), np.float32(DATA["flat"](rng, (40, 4096))), normal(40)
        op = on(lambda *x: ops.LinearEpilogue(*x, None), x, weight, bias)
        assert judge(op, (x, weight, bias), [linear(x, weight) + bias], 1, NEAREST).within


def test_a_softmax_that_is_a_thousandth_off_fails():
    op = on(ops.Softmax, x := normal(2, 32768), axis=1)
    assert judge(op, [x], [op.evaluate([x])[0] * 1.001], 1, NEAREST).failed == "bias"


@pytest.mark.parametrize("terms", [17, 576, 14336, 32768])
@pytest.mark.parametrize("data", ["normal", "positive", "sparse", "heavy tail", "flat"])
def test_a_matmul_that_is_a_thousandth_off_fails(terms, data):
    rng = np.random.default_rng(terms)
    operands = [np.float32(DATA[data](rng, (rows, terms))) for rows in (2, 32)]
    op = on(ops.Linear, *operands)
    for factor in 0.999, 1.001:
        assert not judge(op, operands, [op.evaluate(operands)[0] * factor], 1, NEAREST).within


@pytest.mark.parametrize("keys", [5, 300, 32768])
@pytest.mark.parametrize("sharpness", [0.1, 1, 4])
def test_attention_that_is_a_thousandth_off_fails(keys, sharpness):
    q, k, v = normal(4, 64) * np.float32(sharpness), normal(keys, 64), normal(keys, 64, seed=1)
    op, operands = attention_op(q, k, v)
    (exact,) = op.evaluate(operands)
    assert judge(op, operands, [exact], 1, NEAREST).within
    assert not judge(op, operands, [exact * 1.001], 1, NEAREST).within
    operands = q[None, None], k[None, :, None], v[None, :, None]
    op = on(lambda *x: ops.MaskedAttention(*x, None, 1 / 8), *operands)
    assert not judge(op, operands, [exact[None] * 1.001], 1, NEAREST).within


def test_each_fault_is_named_by_its_test_and_passes_the_worst_case_alone():
    op, (x, weight) = product(14336)
    honest = linear(x, weight)
    one_wrong = honest.copy()
    one_wrong[1, 3] += 0.15
    faults = [
        ("bias", honest * 1.01),
        ("bias", honest + 0.05),
        ("outlier", linear(x[:, :-1], weight[:, :-1])),
        ("outlier", one_wrong),
        ("scatter", honest + 0.04 * (-1) ** np.argsort(np.argsort(honest, None)).reshape(honest.shape)),
    ]
    for test, got in faults:
        verdict = judge(op, (x, weight), [got], 1, NEAREST)
        assert (verdict.within, verdict.failed) == (False, test) and f"fails the {test} test" in verdict.reason
        assert judge(op, (x, weight), [got], 1, NEAREST, worst_case_only=True).within
    assert judge(op, (x, weight), [honest * 2], 1, NEAREST).failed == "worst case"


def test_what_a_launch_detects_is_what_fails_it():
    op, operands = product(4096)
    (exact,) = op.evaluate(operands)
    for worst_case_only in False, True:
        detects = judge(op, operands, [exact], 1, NEAREST, worst_case_only).detects
        passes = [
            judge(op, operands, [exact * (1 + detects * k)], 1, NEAREST, worst_case_only).within for k in (0.99, 1.01)
        ]
        assert passes == [True, False]


def test_a_large_matmul_is_sampled_in_every_row():
    op, operands = product(4096, rows=50, columns=100)
    (exact,) = op.evaluate(operands)
    for row in range(50):
        got = exact.copy()
        got[row] += 0.1
        assert judge(op, operands, [got], 1, NEAREST).failed == "outlier"


def test_likely_errors_are_carried_through_fused_and_composite_ops():
    x, gate, up = normal(2, 4096), normal(32, 4096) / 64, normal(32, 4096, seed=1) / 64
    image, kernel = normal(1, 4, 4, 1024), normal(8, 3, 3, 1024)
    cases = [
        (lambda *x: ops.GatedLinear(*x, "silu"), (x, gate, up)),
        (lambda *x: ops.LinearEpilogue(*x, None), (x, gate, normal(32))),
        (lambda *x: ops.Conv(*x, ops.Window((3, 3))), (image, kernel)),
        (ops.ExpertLinear, (x, np.stack([gate, up]), np.int32([[1, 0], [0, 0]]))),
    ]
    for kind, operands in cases:
        op = on(kind, *operands)
        got = [op.evaluate(operands)[0] * 1.001]
        assert judge(op, operands, got, 1, NEAREST, worst_case_only=True).within
        assert judge(op, operands, got, 1, NEAREST).failed == "bias"


def test_decoding_that_drops_the_newest_key_fails():
    q, k, v = normal(4, 64), normal(4096, 64), normal(4096, 64, seed=1)
    op, operands = attention_op(q, k, v)
    assert judge(op, operands, [attention(q, k, v)], 1, NEAREST).within
    assert not judge(op, operands, [attention(q, k[:-1], v[:-1])], 1, NEAREST).within


def test_a_bound_that_allows_anything_is_no_bound():
    q, k, v = normal(4, 64), normal(40, 64), normal(40, 64, seed=1)
    narrow = Contract(name="bf16 sums", default={"accumulator": "bf16"})
    op, operands = attention_op(q * 8, k, v)
    verdict = judge(op, operands, op.evaluate(operands), 1, narrow)
    assert verdict.within and verdict.bound == np.inf and "unbounded" in verdict.reason
    zeros = np.zeros((2, 64), np.float32)
    assert judge(on(ops.Linear, zeros, k), (zeros, k), [zeros @ k.T], 1, NEAREST).bound < np.inf


def test_a_nan_is_not_measured_against_the_bound():
    x = np.zeros(1, np.float32)
    verdict = judge(on(ops.Exp, x), [x], [np.full(1, np.nan)], 1, Contract(name="F32"))
    assert not verdict.within and verdict.reason == "result 0 at [0] is nan where the reference is 1"
