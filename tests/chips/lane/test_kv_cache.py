"""Keys and values kept in e4m3."""

import ml_dtypes
import numpy as np
import pytest

from shims import GraphBuilder, Knobs, LaneShim, check, load, plan
from tests.support.checkpoints import save_llama


@pytest.mark.parametrize("rows", [3, 20], ids=["by row", "tiled"])
def test_it_rounds_as_ml_dtypes_and_an_overflow_reaches_the_rows_that_see_it(rows):
    b = GraphBuilder()
    x, slots = b.input("x", (rows, 2, 20)), b.input("slots", (rows,), "i32")
    cache = b.state("cache", (rows, 2, 20), role="cache")
    kept = b.update(cache, b.scatter(cache, slots, x))
    graph = b.build({"y": b.attention(x, kept, kept, b.input("start", (rows,), "i32"), slots + 1)})
    p = plan(graph, LaneShim(Knobs(cache_precision="e4m3")))
    values = np.random.default_rng(0).standard_normal((rows, 2, 20), np.float32)
    values[1, :, 0], values[2, :, 0] = -464, 465
    inputs = {"x": values, "slots": np.arange(rows), "start": np.zeros(rows, np.int32)}
    y = p.run(inputs)["y"]
    expected = values.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(p.state("cache").astype(np.float32), expected)
    assert np.isfinite(y[:2]).all() and np.isnan(y[2:]).all()
    report = check(graph, LaneShim(Knobs(cache_precision="e4m3")), inputs=inputs)
    (fault,) = report.faults
    assert not report.broken and fault.reason.endswith("the first launch to make one is main/scatter")


def test_a_model_keeps_its_contract_in_half_the_memory(tmp_path):
    save_llama(tmp_path, num_attention_heads=2, num_key_value_heads=1)
    model, lane = load(tmp_path, weights="q8_0"), LaneShim(Knobs(cache_precision="e4m3"))
    report = check(model, lane)
    assert report.ok, str(report)
    ours, usual = (model.decoder(shim).plans for shim in (lane, LaneShim()))
    assert 2 * ours["narrow"].memory.state == usual["narrow"].memory.state
    assert [each.launches for each in ours.values()] == [each.launches for each in usual.values()]
