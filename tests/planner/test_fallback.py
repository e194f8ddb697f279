"""Graphs split across two chips."""

import zlib
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.analysis.reference import values_of
from shims import (
    ANY_LAYOUT,
    ONE_WORD,
    ClassId,
    Contract,
    Fits,
    GraphBuilder,
    Knobs,
    LaneShim,
    PlanError,
    Rates,
    Refuse,
    Split,
    check,
    load,
    ops,
    plan,
)
from tests.planner.test_memory import SHAPE, graphs, seeded
from tests.support.checkpoints import save_llama
from tests.support.graphs import BASE, Scripted, assert_same, decided, graph_of, mnemonics, normal

X = normal(4, 32)
SLOW_LINK = Rates(memory_bytes=1e11, float_ops=1e12, transfer_bytes=1e9, launches=1e6, transfers=1e5)


class Rated(Scripted):
    def rates(self):
        return SLOW_LINK


def without(*kinds, chip=Scripted, **script):
    return chip(fits=lambda op: isinstance(op, kinds) and Refuse(f"no {op.mnemonic}"), **script)


def split(function, chip, fallback=None, **options):
    graph = graph_of(function, x=X)
    made = plan(graph, chip, fallback or Scripted(), **options)
    assert_same(made.run({"x": X}), plan(graph, Scripted()).run({"x": X}))
    return made


def fallen(made):
    return [op.mnemonic for op in made.graph.ops if op.place.fallback and not isinstance(op, ops.Transfer)]


def capricious(seed, odds):
    """Refuses one kind of op in `odds`, and has whims about engines and layouts."""

    def fits(op):
        whim = zlib.crc32(f"{seed} {op.mnemonic} {op.operands[0].type.shape}".encode())
        if isinstance(op, ops.Relayout):
            return Fits()
        if odds and whim % odds == 0:
            return Refuse("a whim")
        layout = [None, "a", "b", ANY_LAYOUT][whim >> 8 & 3]
        return Fits([None, "p", "q"][(whim >> 12) % 3], (layout,), (layout,) * len(op.types))

    return fits


@seeded
@given(graphs(), st.integers(0, 999), st.sampled_from([BASE, ClassId]), st.sampled_from([Scripted, Rated]))
def test_with_random_refusals_runs_follow_the_meaning(graph, seed, native, chip):
    made = plan(graph, chip(native, fits=capricious(seed, 3)), Scripted(fits=capricious(-seed, 0)))
    held, rng = {state: np.zeros(SHAPE) for state in graph.states}, np.random.default_rng(0)
    for run in range(3):
        inputs = {"x": normal(*SHAPE, seed=run), "index": rng.integers(0, 4, 4, np.int32)}
        known = held | {x: inputs[x.key] for x in graph.inputs}
        assert_same(made.run(inputs), {name: values_of([y], known)[0] for name, y in graph.outputs.items()})
        held = held | {state: values_of([value], known)[0] for state, value in graph.updates.items()}
    assert_same({state: made.state(state.key) for state in held}, held)
    for op in made.graph.ops:
        near = [x.place.fallback == op.place.fallback for x in op.operands if not isinstance(x, ops.Constant)]
        assert all(near) or isinstance(op, ops.Transfer), "only a transfer reads another chip's memory"


def test_it_decomposes_before_it_falls_back():
    assert fallen(split(lambda b, x: b.softmax(x), Scripted(BASE))) == []
    made = split(lambda b, x: b.softmax(-x), without(ops.Exp, native=BASE))
    assert fallen(made) == ["softmax"]
    assert decided(made, "SOFTMAX")[:1] == [
        ("fell back", "the chip decomposes SOFTMAX, and cannot run its part exp: no exp")
    ]


def test_parts_are_shared_out_when_neither_chip_has_them_all():
    made = split(lambda b, x: b.softmax(x), without(ops.Exp, native=BASE), without(ops.Div, native=BASE))
    assert fallen(made) == ["exp"]


def test_what_neither_runs_is_refused_with_both_reasons_and_without_a_fallback_nothing_moves():
    graph = graph_of(lambda b, x: ops.Exp(x), x=X)
    with pytest.raises(PlanError, match="no exp; nor can scripted: not this either"):
        plan(graph, without(ops.Exp), Scripted(answers={ClassId.ELEMENTWISE: Refuse("not this either")}))
    with pytest.raises(PlanError, match=r"no exp$"):
        plan(graph, without(ops.Exp))


def test_branches_share_partitions_and_a_value_crosses_once():
    def branches(b, x):
        y = -x
        return {"a": ops.Abs(ops.Exp(y)), "b": ops.Abs(ops.Tanh(y)), "c": ops.Exp(x)}

    made = split(branches, without(ops.Exp, ops.Tanh))
    assert [(part.fallback, len(part.steps)) for part in made.partitions] == [(False, 1), (True, 3), (False, 2)]
    assert (made.crossings.count, made.crossings.nbytes) == (3, 3 * X.nbytes)
    assert [launch.kernel for launch in made.launches].count("transfer") == 3
    assert "crossings  3, of 1.5 kB in all" in made.summary()


def test_rules_fuse_within_a_chip_and_within_an_engine():
    def biased(b, x):
        return b.linear(x, b.constant(normal(8, 32)), b.constant(normal(8)))

    engines = Scripted(fits=lambda op: Fits("cube" if op.cls is ClassId.PRODUCT else "vector"))
    made = split(biased, engines)
    assert decided(made, "bias_epilogue") == [("refused", "its parts are on different engines: cube and vector")]
    assert [(part.engine, part.multiply_adds) for part in made.partitions] == [("cube", 4 * 32 * 8), ("vector", 0)]
    assert decided(split(biased, without(ops.Add)), "bias_epilogue") == [
        ("refused", "its parts are on different chips")
    ]
    assert fallen(split(biased, without(ops.Add, ops.Linear))) == ["linear_epilogue"]


def test_engines_take_few_turns():
    chip = Scripted(BASE, fits=lambda op: Fits("a" if isinstance(op, ops.Exp) else "b"))
    made = split(lambda b, x: {str(n): ops.Tanh(ops.Exp(x + n)) for n in range(5)}, chip)
    assert [engine for engine, _ in groupby(launch.engine for launch in made.launches)] == ["b", "a", "b"]


def island(b, x, width=0):
    inner = ops.Tanh(x)
    inner = b.linear(b.linear(inner, b.constant(normal(width, 32))), b.constant(normal(32, width))) if width else -inner
    return ops.Tanh(inner)


def test_a_small_island_is_not_worth_its_crossings_but_a_large_one_is():
    small = split(island, without(ops.Tanh, chip=Rated, native=BASE), Scripted(BASE))
    assert fallen(small) == ["tanh", "neg", "tanh"] and small.crossings.count == 0
    assert sorted(outcome for outcome, _ in decided(small, "ELEMENTWISE") if outcome != "emulated") == [
        "fell back",
        "fell back",
        "moved",
    ]
    assert "would take an estimated 21 us" in small.explain()
    large = split(lambda b, x: island(b, x, 20_000), without(ops.Tanh, chip=Rated))
    assert fallen(large) == ["tanh", "tanh"] and large.crossings.count == 2
    assert large.estimate.crossings == pytest.approx(2 * (1e-5 + X.nbytes / 1e9)) and large.estimate.assumed
    assert "not measured" in large.summary()


def test_a_chip_with_no_rates_keeps_all_but_reshapes_and_has_no_estimate():
    made = split(island, without(ops.Tanh, native=BASE))
    assert fallen(made) == ["tanh", "tanh"] and made.estimate is None
    assert split(lambda b, x: ops.Tanh(b.reshape(ops.Tanh(x), (128,))), without(ops.Tanh)).crossings.count == 0


def scoped(b, x):
    for name in "layers.1.mlp", "layers.10.mlp", "head":
        with b.scope(name):
            x = b.softmax(x) if name == "head" else ops.Tanh(x)
    return x


@pytest.mark.parametrize(
    ("pin", "expected"),
    [
        ({"layers.1": "fallback"}, ["layers.1.mlp"]),
        ({"layers.*.mlp:tanh": "fallback"}, ["layers.1.mlp", "layers.10.mlp"]),
        ({ClassId.SOFTMAX: "fallback"}, ["head"]),
        ({"ELEMENTWISE": "fallback", "layers.10": "chip"}, ["layers.1.mlp"]),
    ],
)
def test_pins(pin, expected):
    made = split(scoped, Scripted(), Scripted(BASE | {ClassId.SOFTMAX}), pin=pin)
    assert [op.name for op in made.graph.ops if op.place.fallback and op.mnemonic != "transfer"] == expected


def test_a_pin_overrules_the_estimate_but_not_the_chip():
    assert fallen(split(island, without(ops.Tanh, chip=Rated), pin={"neg": "chip"})) == ["tanh", "tanh"]
    graph = graph_of(scoped, x=X)
    for chip, fallback, pin, message in [
        (without(ops.Exp, native=BASE), Scripted(), {"head": "chip"}, r"no exp \(it is pinned there\)"),
        (Scripted(), Scripted(), {"tail": "chip"}, "the pin 'tail' covers no op"),
        (Scripted(), Scripted(), {"head": "gpu"}, "Valid: chip, fallback"),
        (Scripted(), None, {"head": "chip"}, "needs a fallback"),
    ]:
        with pytest.raises(PlanError, match=message):
            plan(graph, chip, fallback, pin=pin)


def test_a_chip_may_read_a_form_that_only_its_fallback_can_make():
    chip = without(
        ops.Quantize, activation=lambda op, operand: ONE_WORD if op.cls is ClassId.PRODUCT and not operand else None
    )
    made = plan(graph_of(lambda b, x: b.linear(x, b.constant(np.eye(32))), x=X), chip, Scripted())
    assert mnemonics(made) == ["quantize", "transfer", "linear"]
    np.testing.assert_array_equal(made.run({"x": X})["y"], ONE_WORD.round(X))


def cached(rows):
    b = GraphBuilder()
    cache = b.state("cache", (4, 32), role="cache")
    b.update(cache, b.scatter(cache, b.input("at", (rows,), "i32"), b.input("x", (rows, 32))))
    return b.build({})


def test_a_state_is_kept_as_its_own_chip_says_and_stays_there_for_plans_that_share_it():
    def one_row(op):
        return isinstance(op, ops.Scatter) and op.index.type.size > 1 and Refuse("one row at a time")

    chips = (
        Scripted(fits=one_row, contract=Contract(name="A", cache="f32")),
        Scripted(contract=Contract(name="B", cache="f16")),
    )
    wide = plan(cached(2), *chips)
    narrow = plan(cached(1), *chips, share=wide)
    assert (wide.contract.name, wide.fallback_contract.name) == ("A", "B")
    wide.run({"at": [0, 1], "x": X[:2]})
    narrow.run({"at": [2], "x": X[2:3]})
    np.testing.assert_array_equal(wide.state("cache"), np.float16([*X[:3], np.zeros(32)]))
    with pytest.raises(PlanError, match="cannot share memory"):
        plan(cached(1), chips[0], share=wide)


def test_a_model_runs_and_checks_on_a_paper_chip_with_the_lane_behind_it(tmp_path):
    save_llama(tmp_path)
    model, lane = load(tmp_path), LaneShim(Knobs(cache_precision="f32"))
    chip = Scripted(answers={ClassId.ATTENTION: Refuse("not yet"), ClassId.GATHER: Refuse("not yet")})
    decoder, alone = model.decoder(chip, 16, fallback=lane), model.decoder(Scripted(), 16)
    for tokens in [1, 2, 3], [4]:
        np.testing.assert_allclose(decoder.feed(tokens), alone.feed(tokens), atol=1e-3)
    assert {launch.emulated for launch in decoder.plans["narrow"].launches if launch.fallback} == {False}
    assert check(model, Split(chip, lane), tokens=8).ok


def test_a_place_is_a_device_and_still_tells_whether_that_is_the_fallback():
    made = plan(graph_of(lambda b, x: ops.Exp(-x), x=normal(2)), Scripted(), Scripted(), pin={"exp": "fallback"})
    assert [(op.place.device, op.place.fallback) for op in made.graph.ops] == [(0, False), (1, True), (1, True)]
    assert made.graph.ops[-1].place.fallback is made.launches[-1].fallback is made.partitions[-1].fallback is True
