"""State, aliasing and the arena, on random graphs against their reference semantics."""

from itertools import combinations

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from registry.analysis.reference import values_of
from shims import ClassId, GraphBuilder, Rows, ops, plan
from shims.planner.compile.arena import Lifetime, lay_out
from tests.support.graphs import BASE, Scripted, assert_same, decided, mnemonics, normal

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
SHAPE = (4, 4)
STEPS = [
    lambda b, x, y, index: b.scatter(x, index, y),
    lambda b, x, y, index: b.scatter(x, b.slice(index, 0, 0, 2), b.slice(y, 0, 1, 3)),
    lambda b, x, y, index: b.reshape(b.scatter(b.reshape(x, (4, 2, 2)), index, b.reshape(y, (4, 2, 2))), SHAPE),
    lambda b, x, y, index: b.reshape(b.reshape(x, (16,)), SHAPE),
    lambda b, x, y, index: x + y,
    lambda b, x, y, index: ops.Tanh(x - y),
    lambda b, x, y, index: b.gather(x, index),
    lambda b, x, y, index: b.linear(x, b.constant(normal(*SHAPE, seed=len(x.operands) + len(y.operands)) / 4)),
    lambda b, x, y, index: b.rms_norm(x, b.reshape(b.last_row(y), (4,)), 0.5),
    lambda b, x, y, index: b.broadcast(b.last_row(x), SHAPE),
]


@st.composite
def graphs(draw):
    """Any value may be read, written over, output, or made the next value of any state."""
    b = GraphBuilder()
    index = b.input("index", (4,), "i32")
    states = [b.state(f"s{n}", SHAPE) for n in range(draw(st.integers(1, 3)))]
    values = [b.input("x", SHAPE), *states]
    constant = b.constant(normal(*SHAPE))

    def pick(*more):
        return [*reversed(values), *more][draw(st.integers(0, len(values) + len(more) - 1))]

    for step in draw(st.lists(st.sampled_from(STEPS), max_size=10)):
        values.append(step(b, pick(constant) if step is STEPS[0] else pick(), pick(), index))
    for state in states:
        if draw(st.integers(0, 4)) < 4:
            b.update(state, pick(constant))
    return b.build({f"y{n}": pick(constant) for n in range(draw(st.integers(0, 3)))})


@seeded
@given(graphs(), st.sampled_from([BASE, ClassId]))
def test_runs_follow_the_meaning(graph, native):
    made, rng = plan(graph, Scripted(native)), np.random.default_rng(0)
    held = {state: np.float64(normal(*SHAPE, seed=n + 1)) for n, state in enumerate(graph.states)}
    for state, values in held.items():
        made.set_state(state.key, values)
    for run in range(3):
        inputs = {"x": normal(*SHAPE, seed=run + 9), "index": rng.integers(0, 4, 4, np.int32)}
        known = held | {x: inputs[x.key] for x in graph.inputs}
        assert_same(made.run(inputs), {name: values_of([y], known)[0] for name, y in graph.outputs.items()})
        held = held | {state: values_of([value], known)[0] for state, value in graph.updates.items()}
        assert_same({state: made.state(state.key) for state in held}, held)


@seeded
@given(graphs())
def test_a_result_lies_on_no_operand_but_the_one_that_it_overwrites(graph):
    made = plan(graph, Scripted())
    with made.stepping({"x": normal(*SHAPE), "index": [0, 1, 2, 3]}) as (executor, _):
        schedule = executor.schedule
    for op in (step.op for step in schedule.steps):
        for number, result in enumerate(op.results):
            mine = schedule.places[result].buffer
            others = [x for n, x in enumerate(op.operands) if n != op.overwrites().get(number)]
            for other in (schedule.places[x].buffer for x in (*others, *op.results[:number]) if x in schedule.places):
                apart = other.offset >= mine.offset + mine.nbytes or mine.offset >= other.offset + other.nbytes
                assert other.region is not mine.region or apart


@seeded
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 12), st.integers(0, 5))), st.sampled_from([1, 64]))
def test_blocks_that_live_together_lie_apart(drawn, alignment):
    blocks = [Lifetime(nbytes, first, first + length) for nbytes, first, length in drawn]
    offsets, size = lay_out(blocks, alignment)
    placed = list(zip(offsets, blocks, strict=True))
    assert all(offset % alignment == 0 and offset + block.nbytes <= size for offset, block in placed)
    for (at, a), (other, b) in combinations([each for each in placed if each[1].nbytes], 2):
        assert a.last < b.first or b.last < a.first or at + a.nbytes <= other or other + b.nbytes <= at


def test_a_chain_takes_the_room_of_two_values():
    b = GraphBuilder()
    x = b.input("x", (Rows(1, 8), 16))
    for _ in range(20):
        x = b.softmax(x)
    assert plan(b.build({"y": x}), Scripted()).memory.arena == 2 * 8 * 16 * 4


def cache(output):
    b = GraphBuilder()
    old = b.state("cache", (8, 4))
    new = b.update(old, b.scatter(old, b.input("slot", (1,), "i32"), b.input("x", (1, 4))))
    return plan(b.build({"y": output(old, new)}), Scripted())


def test_a_cache_is_written_in_place():
    assert mnemonics(cache(lambda old, new: -new)) == ["scatter", "neg"]


def test_a_state_that_is_never_updated_is_never_written_over():
    b = GraphBuilder()
    made = plan(b.build({"y": b.scatter(b.state("s", (2,)), b.constant([0]), b.input("x", (1,)))}), Scripted())
    assert made.run({"x": [5]})["y"].tolist() == [5, 0]
    assert not made.state("s").any()


def test_a_copy_is_on_record():
    made = cache(lambda old, new: new - old)
    assert ("inserted", "scatter would overwrite a value that must last") in decided(made, "MOVE")
