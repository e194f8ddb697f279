import numpy as np
import pytest
import torch

from registry.analysis.verdict import judge
from shims import ClassId, GraphBuilder, Knobs, LaneShim, Rows, ops, plan

SLOTS = 300


def attention(shim, rows, heads=6, groups=2, width=20, held=()):
    b = GraphBuilder()
    q = b.input("q", (rows, heads, width))
    k, v = (b.input(name, (SLOTS, groups, width)) for name in "kv")
    y = b.attention(q, k, v, b.input("start", (rows,), "i32"), b.input("stop", (rows,), "i32"))
    return plan(b.build({"y": y}), shim, held=held)


def operands(start, stop, heads=6, groups=2, width=20):
    """Slots that no row sees hold NaN."""
    rng = np.random.default_rng(0)
    start, stop = np.array(start, np.int32), np.array(stop, np.int32)
    q = rng.standard_normal((len(start), heads, width), np.float32)
    k, v = rng.standard_normal((2, SLOTS, groups, width), np.float32)
    seen = (np.arange(SLOTS) >= start[:, None]) & (np.arange(SLOTS) < stop[:, None])
    q_, k_, v_ = (torch.from_numpy(x).double().transpose(0, 1) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(q_, k_, v_, torch.from_numpy(seen), enable_gqa=True)
    k[~seen.any(0)] = v[~seen.any(0)] = np.nan
    return {"q": q, "k": k, "v": v, "start": start, "stop": stop}, expected.transpose(0, 1).numpy()


SPANS = {
    "two queries on five keys": ([0, 0], [4, 5]),
    "empty, reversed and past the ends": ([7, 9, -5, 290], [7, 2, 3, 999]),
    "causal after a cache": ([0] * 37, range(101, 138)),
    "two sequences with a gap, and a row that sees nothing": (
        [3] * 9 + [0] + [200] * 9,
        [*range(60, 69), 0, *range(250, 259)],
    ),
}


@pytest.mark.parametrize("held", [(), ("decode_attention", "prefill_attention")], ids=["scheduled", "whole"])
def test_attention_agrees_with_torch(lane, held):
    for start, stop in SPANS.values():
        inputs, expected = operands(start, stop)
        y = attention(lane(activations="dequant"), len(start), held=held).run(inputs)["y"]
        np.testing.assert_allclose(y, expected, atol=2e-6, rtol=0, equal_nan=False)


@pytest.mark.parametrize("shape", [(6, 2, 64), (18, 6, 144), (12, 2, 256)], ids=str)
def test_heads_of_several_registers_and_groups_of_several_chunks(shape):
    for start, stop in SPANS.values():
        inputs, expected = operands(start, stop, *shape)
        y = attention(LaneShim(Knobs(activations="dequant")), len(start), *shape).run(inputs)["y"]
        np.testing.assert_allclose(y, expected, atol=4e-6, rtol=0, equal_nan=False)


def test_tiles_round_as_the_contract_says(lane):
    inputs, expected = operands(*SPANS["causal after a cache"])
    errors = {}
    for activations in "dequant", "two_pass_int8", "int8_act":
        p = attention(lane(activations=activations), Rows(1, 64))
        (op,) = p.graph.ops
        y = p.run(inputs)["y"]
        assert op.cls is ClassId.PREFILL_ATTENTION
        assert judge(op, list(inputs.values()), [y], len(y), p.contract).within
        errors[activations] = np.abs(y - expected).mean()
    assert 10 * errors["dequant"] < errors["two_pass_int8"] < errors["int8_act"] / 2


@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.parametrize("poisoned", ["k", "v"])
def test_nan_reaches_only_the_rows_that_see_it(rows, poisoned):
    inputs, _ = operands([0] * rows, range(1, rows + 1))
    inputs[poisoned][2] = np.nan
    y = attention(LaneShim(), rows).run(inputs)["y"]
    assert np.isfinite(y[:2]).all() and np.isnan(y[2:]).all()


@pytest.mark.parametrize("rows", [3, 50])
def test_threads_do_not_change_a_bit(rows):
    inputs, _ = operands([0] * rows, range(240, 240 + rows))
    one, *others = (attention(LaneShim(Knobs(threads=threads)), rows).run(inputs)["y"] for threads in (1, 2, 5))
    assert all(np.array_equal(one, other) for other in others)


def test_a_batch_and_wide_heads_take_other_kernels_and_the_plan_says_why():
    assert isinstance(attention(LaneShim(batch=True), 40).graph.ops[0], ops.DecodeAttention)
    p = attention(LaneShim(), 40, width=272)
    assert isinstance(p.graph.ops[0], ops.Attention)
    assert "head width 272 is more than 256" in p.explain()
