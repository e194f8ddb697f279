"""The simulator as a chip: under the tools, under a model, and as either half of a split."""

import numpy as np
import pytest
from shims_simulator import Counters, SimulatorKnobs, SimulatorShim, lowering

from shims import (
    ClassId,
    GraphBuilder,
    PlanError,
    ReferenceShim,
    RunError,
    Split,
    check,
    conform,
    load,
    ops,
    plan,
    profile,
)
from tests.support.checkpoints import TINY, save_llama
from tests.support.graphs import graph_of, normal
from tests.support.sketches import Wired

CONTEXT = 32
PROMPT = [1, 17, 42, 99, 7]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_llama(folder)
    return load(folder)


def test_it_conforms_with_a_kernel_for_all_that_it_accepts():
    report = conform(SimulatorShim(), require_kernels=True, max_cases=12, max_elements=4096, mypy=False)
    assert report.ok, report
    assert not report.failures


def test_every_launch_of_a_llama_is_a_kernel_within_the_contract(llama):
    report = check(llama, SimulatorShim(), tokens=8, context=CONTEXT)
    assert report.ok, report
    assert set(report.findings().values()) == {"kernel"}
    assert [each.end.same_top for each in report.plans] == [1, 1]


def test_it_is_profiled_by_its_own_clock_against_its_own_rates(llama):
    report = profile(llama, SimulatorShim(), tokens=8, context=CONTEXT, runs=1)
    assert (report.clock, report.limits.source) == ("device", "declared")
    launches = {launch.name: launch for launch in report.plans[0].launches}
    assert all(launch.seconds >= launch.least_seconds for launch in launches.values())
    head = next(launch for name, launch in launches.items() if name.startswith("lm_head:linear"))
    vocabulary, width = TINY["vocab_size"], TINY["hidden_size"]
    assert head.seconds == (200 + vocabulary * (2 * width + 1) * 4 / 64) / 1e9


def test_it_decodes_with_weights_and_cache_left_on_the_device(llama):
    decoder, reference = (llama.decoder(chip, CONTEXT) for chip in (SimulatorShim(), ReferenceShim()))
    for each in decoder.plans.values():
        each.load()
    narrow = decoder.plans["narrow"]
    device, weights = narrow.device, narrow.memory.weights
    assert weights <= device.counters.bytes_uploaded < 1.01 * weights  # one copy for both plans

    tokens = PROMPT
    for _ in range(6):
        device.counters = Counters()
        logits, wanted = decoder.feed(tokens), reference.feed(tokens)
        np.testing.assert_allclose(logits, wanted, atol=1e-4)
        assert logits.argmax() == wanted.argmax()
        tokens = [int(logits.argmax())]
    assert device.counters == Counters(
        uploads=3, bytes_uploaded=3 * 4, downloads=1, bytes_downloaded=4 * TINY["vocab_size"], binds=0, replays=1
    )


@pytest.mark.parametrize("other", [Wired, SimulatorShim])
@pytest.mark.parametrize("as_fallback", [False, True])
def test_it_takes_either_half_of_a_split_model(llama, other, as_fallback):
    chips = (other(), SimulatorShim()) if as_fallback else (SimulatorShim(), other())
    pin = {
        "layers.*.self_attn": "fallback" if as_fallback else "chip",
        "layers.*.mlp": "chip" if as_fallback else "fallback",
    }
    report = check(llama, Split(*chips, pin), tokens=8, context=CONTEXT)
    assert report.ok, report
    launches = [launch for each in report.plans for launch in each.launches]
    assert {launch.kind for launch in launches if launch.chip == "simulator"} == {"kernel", "transfer"}
    assert {launch.fallback for launch in launches} == {False, True}
    assert [each.end.same_top for each in report.plans] == [1, 1]


def test_what_it_refuses_has_a_reason_and_can_fall_back():
    x = normal(3, 4).astype(np.float64)
    graph = graph_of(lambda b, x: x * x, x=x)
    with pytest.raises(PlanError, match="its types are bool, i8, u8, i16, i32, i64, f32, not f64"):
        plan(graph, SimulatorShim())
    split = plan(graph, SimulatorShim(), ReferenceShim())
    assert [(launch.cls, launch.fallback) for launch in split.launches] == [(ClassId.ELEMENTWISE, True)]
    np.testing.assert_array_equal(split.run({"x": x})["y"], x * x)


def test_a_computed_index_out_of_range_fails_its_launch_and_no_more():
    b = GraphBuilder()
    table, at = normal(4, 8), b.input("at", (2,), "i32")
    made = plan(b.build({"y": b.gather(b.constant(table), at + 1)}), SimulatorShim())
    with pytest.raises(RunError, match=r"the launch gather failed: the index 4 is out of range; .* below 4"):
        made.run({"at": [0, 3]})
    np.testing.assert_array_equal(made.run({"at": [0, 2]})["y"], table[[1, 3]])


def test_a_model_must_fit_its_capacity(llama):
    with pytest.raises(RunError, match=r"needs [\d,]+ bytes of memory, but simulator has 100,000"):
        llama.decoder(SimulatorShim(SimulatorKnobs(capacity=100_000)), CONTEXT).feed(PROMPT)


def test_an_elementwise_op_without_an_opcode_is_refused(monkeypatch):
    monkeypatch.delitem(lowering.ELEMENTWISE, ops.Neg)
    with pytest.raises(PlanError, match="cannot run ELEMENTWISE: it has no opcode for neg"):
        plan(graph_of(lambda b, x: -x, x=normal(3)), SimulatorShim())
