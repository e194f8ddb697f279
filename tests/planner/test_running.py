"""Running a plan: its inputs, its results, its state, and plans that share memory."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shims import Contract, DType, GraphBuilder, HostLink, PlanError, ReferenceShim, Rows, RunError, Tensor, plan
from tests.support.graphs import Linked, Scripted, graph_of, meant, normal, planned

GOOD = {"x": normal(2, 3), "slot": [1, 0]}


def store(rows=4, weight=None, slots=6):
    b = GraphBuilder()
    x, slot = b.input("x", (Rows(1, rows), 3)), b.input("slot", (Rows(1, rows),), "i32")
    cache, runs = b.state("cache", (slots, 3)), b.state("runs", (), "i32")
    y = x if weight is None else b.linear(x, b.constant(weight))
    return b.build({"runs": b.update(runs, runs + 1), "y": y, "cache": b.update(cache, b.scatter(cache, slot, y))})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (GOOD["x"], "a mapping from name to array; the names are x, slot"),
        ({"x": GOOD["x"]}, "the input 'slot', i32[rows], is missing"),
        (GOOD | {"slots": 1}, "unknown input 'slots'. Did you mean 'slot'?"),
        (GOOD | {"x": normal(2, 4)}, "input 'x' has the shape [2, 4], not [2, 3]"),
        (GOOD | {"x": 1.0}, "input 'x' has the shape [], not [rows, 3]"),
        (GOOD | {"x": normal(5, 3)}, "input 'x' has 5 rows; this plan takes 1 to 4"),
        (GOOD | {"x": normal(0, 3)}, "input 'x' has 0 rows"),
        (GOOD | {"slot": [0]}, "input 'slot' has the shape [1], not [2]"),
        (GOOD | {"slot": [0, 6]}, "input 'slot': the index 6 is out of range"),
        (GOOD | {"slot": [0, -1]}, "the index -1 is out of range"),
        (GOOD | {"slot": [0, 2**32]}, "holds 4294967296, which is not a value of i32"),
        (GOOD | {"slot": [0, 0.5]}, "holds 0.5, which is not a value of i32"),
        (GOOD | {"x": [[1], [2, 3]]}, "input 'x' is not an array"),
        (GOOD | {"x": GOOD["x"] * 1j}, "holds complex64, not f32"),
        (GOOD | {"x": [[np.inf, np.nan, -1e39]] * 2}, "input 'x' holds -1e+39, which is beyond f32"),
        (GOOD | {"x": "text"}, "not f32"),
    ],
)
def test_bad_inputs_leave_the_state_unchanged(inputs, message):
    made = plan(store(), Scripted())
    before = made.run(GOOD)
    with pytest.raises(RunError, match=re.escape(message)):
        made.run(inputs)
    assert made.state("runs") == 1
    np.testing.assert_array_equal(made.state("cache"), before["cache"])


def test_an_index_computed_in_the_graph_is_checked_by_its_op():
    def lookup(b, x, i):
        with b.scope("embed"):
            return b.gather(x, i + 1)

    with pytest.raises(RunError, match="embed: the index 2 is out of range"):
        planned(lookup, Scripted(), x=normal(2, 3), i=np.int32([1]))


@pytest.mark.parametrize("chip", [Scripted(), Linked(HostLink())], ids=["paper", "plain"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (1, 1), (5, 7)])
def test_sizes_of_zero_and_one(chip, shape):
    def function(b, x):
        return b.reduce(b.linear(b.softmax(x), x), "sum", 0)

    x = normal(*shape)
    got = plan(graph_of(function, x=x), chip).run({"x": x})["y"]
    np.testing.assert_allclose(got, meant(function, x=x), 1e-5, strict=True)


def test_rows_on_an_inner_axis():
    b = GraphBuilder()
    x = b.input("x", (3, Rows(1, 5), 2))
    made = plan(b.build({"y": b.transpose(-b.reshape(x, (1, 3, Rows(1, 5), 2, 1)), (0, 3, 1, 4, 2))}), Scripted())
    for rows in 5, 1, 3:
        x = normal(3, rows, 2)
        np.testing.assert_array_equal(made.run({"x": x})["y"][0, :, :, 0], -x.transpose(2, 0, 1))


@pytest.mark.parametrize(
    "x",
    [normal(3, 2).T, normal(4, 6)[::-2, ::2], np.broadcast_to(normal(3), (2, 3)), normal(2, 3).astype(">f4")],
    ids=["transposed", "reversed", "read-only", "big-endian"],
)
def test_inputs_of_any_strides(x):
    np.testing.assert_array_equal(plan(store(), Scripted()).run(GOOD | {"x": x})["y"], x)


def test_an_input_is_not_written_over():
    x = normal(2, 3)
    planned(lambda b, x: b.scatter(x, b.constant([0]), b.constant(np.zeros((1, 3)))), Scripted(), x=x)
    np.testing.assert_array_equal(x, normal(2, 3))


def test_results_are_the_callers_own():
    made = plan(store(), Scripted())
    first = made.run(GOOD)
    kept = {name: y.copy() for name, y in first.items()}
    for y in made.run({"x": normal(2, 3, seed=1), "slot": [0, 1]}).values():
        y[...] = 99
    np.testing.assert_equal(first, kept)
    np.testing.assert_array_equal(made.state("cache")[:2], normal(2, 3, seed=1))


def test_a_constant_is_a_snapshot_and_stays_so_as_a_result():
    b, data = GraphBuilder(), np.arange(100)
    made = plan(b.build({"y": b.constant(data)}), Scripted())
    data[:] = 0
    made.run({})["y"][:] = 0
    assert made.run({})["y"].tolist() == list(range(100))


def test_state_can_be_read_set_and_reset():
    made = plan(store(), Scripted())
    made.set_state("runs", 41)
    assert made.run(GOOD)["runs"] == 42
    made.reset()
    assert made.state("runs") == 0 and not made.state("cache").any()
    with pytest.raises(RunError, match=r"unknown state 'run'.*Valid: runs, cache"):
        made.state("run")
    with pytest.raises(RunError, match=re.escape("has the shape [6, 3], not [3]")):
        made.set_state("cache", normal(3))


def test_threads_take_turns():
    made = plan(store(), Scripted())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: made.run(GOOD | {"x": np.full((2, 3), n)}), range(100)))
    assert [result["y"][1, 2] for result in results] == list(range(100))
    assert sorted(result["runs"] for result in results) == list(range(1, 101))


def watched(array, on_read):
    tensor = Tensor.of(array)
    return Tensor(tensor.shape, tensor.format, lambda start, stop: (on_read(), tensor.read(start, stop))[1])


def test_shared_plans_have_one_state_and_read_a_weight_once():
    reads, chip = [], Scripted()
    weight = watched(2 * np.eye(3, dtype=np.float32), lambda: reads.append(1))
    narrow = plan(store(2, weight), chip)
    wide, alone = plan(store(4, weight), chip, share=narrow), plan(store(4), chip)
    narrow.run(GOOD)
    del narrow
    result = wide.run({"x": np.ones((3, 3)), "slot": [2, 3, 4]})
    np.testing.assert_array_equal(result["cache"][:3], 2 * np.stack([*GOOD["x"][::-1], np.ones(3)]))
    assert (result["runs"], alone.run(GOOD)["runs"], len(reads)) == (2, 1, 1)


@pytest.mark.parametrize(
    ("graph", "chip", "message"),
    [
        (store(), ReferenceShim(), "a plan for reference cannot share memory with one for scripted"),
        (store(), Scripted(contract=Contract(name="other")), "the contracts differ"),
        (store(slots=7), Scripted(), "the state 'cache' is f32[7, 3] here, but f32[6, 3] in the plan it shares"),
    ],
)
def test_what_cannot_be_shared(graph, chip, message):
    with pytest.raises(PlanError, match=re.escape(message)):
        plan(graph, chip, share=plan(store(), Scripted()))


def test_a_plan_may_die_on_one_thread_while_another_runs_its_partner():
    """The collector may free a plan on any thread, such as one that the running thread is waiting for."""
    plans, outcomes = [plan(store(), Scripted())], []
    plans[0].run(GOOD)

    def eye():
        freeing = threading.Thread(target=plans.clear, daemon=True)
        freeing.start()
        freeing.join(timeout=20)
        outcomes.append("stuck" if freeing.is_alive() else "freed")
        return np.eye(3)

    plan(store(weight=Tensor.computed((3, 3), DType.F32, eye)), Scripted(), share=plans[0]).run(GOOD)
    assert outcomes == ["freed"]
