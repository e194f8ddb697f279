"""Emulated ops work on the plan's memory where it lies."""

import tracemalloc

import numpy as np
import pytest

from shims import Arithmetic, Contract, GraphBuilder, ReferenceShim, Rows, plan
from tests.support.graphs import normal
from tests.support.paper import Paper

BF16 = Paper(Contract(name="Bf16", default=Arithmetic(operands="bf16")))


def attending(slots, rows):
    b = GraphBuilder()
    x = b.input("x", (Rows(1, rows), 2, 8))
    slot, start, stop = (b.input(name, (Rows(1, rows),), "i32") for name in ("slot", "start", "stop"))
    cache = b.state("cache", (slots, 2, 8))
    cache = b.update(cache, b.scatter(cache, slot, x))
    return b.build({"y": b.attention(x, cache, cache, start, stop, scale=0.3)})


def test_a_step_copies_no_kv_cache():
    b = GraphBuilder()
    x, slot = b.input("x", (1, 2, 8)), b.input("slot", (1,), "i32")
    keys, values = (b.state(name, (1 << 16, 2, 8)) for name in "kv")
    keys, values = (b.update(cache, b.scatter(cache, slot, x)) for cache in (keys, values))
    p = plan(b.build({"y": b.attention(x, keys, values, slot * 0, slot + 1, scale=1)}), BF16)
    p.run({"x": np.ones((1, 2, 8)), "slot": [0]})
    tracemalloc.start()
    y = p.run({"x": np.zeros((1, 2, 8)), "slot": [1]})["y"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (y == 0.5).all()
    assert peak < 4 * 16 << 16 >> 4


@pytest.mark.parametrize("window", [100, 7])
@pytest.mark.parametrize("last", [1, np.nan, np.inf])
def test_rows_that_are_emulated_together_see_only_their_own_slots(window, last):
    rows, graph = 70, attending(80, 70)
    x, slot = normal(rows, 2, 8), np.arange(rows)
    x[-1] = last
    inputs = {"x": x, "slot": slot, "start": np.maximum(slot - window, 0), "stop": slot + 1}
    got, wanted = (plan(graph, chip).run(inputs)["y"] for chip in (Paper(Contract(name="F32")), ReferenceShim()))
    assert np.isfinite(got[:-1]).all()
    np.testing.assert_allclose(got, wanted, atol=2e-6)


def test_an_accumulator_with_no_infinity_hides_slots_too():
    slot, chip = np.arange(4), Paper(Contract(name="E4m3", default=Arithmetic(accumulator="e4m3")))
    inputs = {"x": normal(4, 2, 8), "slot": slot, "start": 0 * slot, "stop": slot + 1}
    got, wanted = (plan(attending(8, 4), each).run(inputs)["y"] for each in (chip, ReferenceShim()))
    np.testing.assert_allclose(got, wanted, atol=0.5)
