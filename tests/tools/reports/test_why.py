import json
from dataclasses import replace

import pytest

from registry.ir import Computed, Value
from shims import (
    ClassId,
    GraphBuilder,
    HostDevice,
    KernelLaunch,
    LaneShim,
    PlanError,
    ShimsError,
    Tensor,
    TensorGraph,
    ops,
    plan,
    why,
)
from shims.vector import routine
from tests.support.sketches import Faulty, Narrow, ProductLink, Sketch, Wired, layers, products

UP, DOWN = "linear(f32[4, 32], f32[64, 32])", "linear(f32[4, 64], f32[32, 64])"


def stops(report):
    return {case.op: (case.stops_at, case.outcome) for case in report.cases}


def test_each_case_stops_at_its_first_failing_rung():
    report = why(layers(), Narrow())
    assert stops(report) == {
        "rms_norm(f32[4, 32], f32[32], eps=1e-05)": ("dispatch", "emulated"),
        UP: ("kernel", "refused"),
        DOWN: ("measurement", "unmeasured"),
        "add(f32[4, 32], f32[4, 32])": ("dispatch", "emulated"),
    }
    refused = next(case for case in report.cases if case.op == UP)
    assert (refused.reason, refused.sources, refused.counts) == ("more than 32 outputs", ("layers.*.mlp",), {"main": 2})
    assert not any(case.measurement for case in report.cases)


def test_it_lists_gaps_that_plan_does_not_reach():
    class Unfinished(ProductLink):
        def lower(self, op, at):
            raise NotImplementedError("to be written")

    chip = Sketch(refused={ClassId.REDUCE: "no adder tree"}, link=Unfinished())
    with pytest.raises(PlanError) as error:
        plan(layers(), chip)
    report = why(layers(), chip)
    assert "to be written" not in str(error.value)
    assert stops(report)[UP] == stops(report)[DOWN] == ("kernel", "refused")
    assert "dispatch: no adder tree" in str(report)
    assert "to be written" in str(report)
    assert [each.reason for each in report.decomposed] == ["the chip decomposes RMS_NORM"]


def test_an_op_with_no_meaning_stops_at_semantics():
    class Mystery(Computed):
        x: Value

        @property
        def cls(self):
            return ClassId.ELEMENTWISE

        def infer(self):
            return self.x.type

    x = GraphBuilder().input("x", (4,))
    report = why(TensorGraph([x], {"y": Mystery(x)}), Sketch(), require="semantics")
    assert stops(report) == {"mystery(f32[4])": ("semantics", "undefined")}
    assert not report.ok


def test_a_kernel_that_does_not_compile_stops_at_the_kernel_rung():
    @routine
    def misspelt(chunk, out):
        out.missing()

    class Link(ProductLink):
        def lower(self, op, at):
            return [KernelLaunch(misspelt, {"out": at.results[0]})]

    (case,) = why(products(), Sketch(link=Link()), measure=True).cases
    assert (case.stops_at, case.outcome) == ("kernel", "failed")
    assert "misspelt does not compile" in case.reason


def test_a_fault_in_the_chips_answers_is_a_gap_and_hides_no_other():
    chip = Sketch(limit=lambda op: isinstance(op, ops.Linear) and 1 / (op.type.shape[-1] - 64) == 0, link=ProductLink())
    report = why(layers(), chip)
    assert (stops(report)[UP], stops(report)[DOWN]) == (("kernel", "refused"), ("measurement", "unmeasured"))
    assert "ZeroDivisionError" in str(report)


def test_a_refusal_counts_though_a_rule_would_fuse_the_op_away():
    chip = Sketch([ClassId.ELEMENTWISE_CHAIN], limit=lambda op: isinstance(op, ops.Sqrt) and "no square root")
    assert stops(why(layers(), chip))["sqrt(f32[4, 1])"] == ("dispatch", "refused")


@pytest.mark.parametrize(
    ("chip", "measure", "highest"),
    [
        (Sketch(), True, "semantics"),
        (Narrow(), True, "dispatch"),
        (Wired(), False, "kernel"),
        (Faulty(), True, "kernel"),
        (Sketch(link=ProductLink(), contract=False), True, "kernel"),
        (Wired(), True, "measurement"),
    ],
)
def test_require(chip, measure, highest):
    rungs = ["semantics", "dispatch", "kernel", "measurement"]
    passed = [rung for rung in rungs if why(products(), chip, measure=measure, require=rung).ok]
    assert passed == rungs[: rungs.index(highest) + 1]


def test_measuring_works_around_refused_ops_and_passes_no_emulated_one():
    report = why(layers(), Narrow(), measure=True)
    (measured,) = (case for case in report.cases if case.measurement)
    assert (measured.op, measured.stops_at, report.require) == (DOWN, None, "measurement")
    assert 0 < measured.measurement.error <= measured.measurement.bound


def test_measuring_names_a_wrong_kernel_and_one_that_raises():
    (case,) = why(products(), Faulty(), measure=True).cases
    assert case.outcome == "failed"
    assert case.measurement.ratio > 1
    report = why(layers(), Sketch(link=ProductLink(lambda *_: 1 / 0)), measure=True)
    assert (stops(report)[UP], stops(report)[DOWN]) == (("measurement", "failed"), ("measurement", "unmeasured"))


def test_no_weight_is_read_without_measuring():
    b = GraphBuilder()
    unreadable = replace(Tensor.of(products().ops[0].weight.tensor.values()), read=lambda *_: pytest.fail("read"))
    assert why(b.build({"y": b.linear(b.input("x", (4, 32)), b.constant(unreadable))}), Wired()).ok


def test_gaps_in_decode_prefill_and_the_longest_context(llama):
    def limit(op):
        if isinstance(op, ops.Scatter) and op.type.shape[0] > 2048:
            return "11-bit slots"
        if isinstance(op, ops.Gather) and op.table.type.shape[0] == 320:
            return "one row" if op.type.shape[0] == 1 else "many rows"
        return None

    report = why(llama, Sketch(limit=limit))
    found = {}
    for case in (case for case in report.cases if case.outcome == "refused"):
        found.setdefault(case.reason.rpartition(": ")[2], set()).update(case.counts)
    assert found == {
        "one row": {"decode", "long decode"},
        "many rows": {"prefill", "long prefill"},
        "11-bit slots": {"long decode", "long prefill"},
    }
    assert [each.context for each in why(llama, Sketch(), context=64).scenarios] == [64, 64]


def test_a_device_that_is_too_small():
    class Small(HostDevice):
        def capacity(self):
            return 1000

    link = ProductLink()
    link.device = Small
    report = why(products(), Sketch(link=link))
    assert "the device has 1,000" in report.scenarios[0].error
    assert not report.gaps
    assert not report.ok


def test_the_lane_passes_every_rung(llama):
    report = why(llama, LaneShim(), measure=True, context=32)
    assert report.ok, str(report)
    assert {case.outcome for case in report.cases} == {"measured"}


def test_the_command_and_its_baseline(shims, tmp_path):
    known = "--baseline", tmp_path / "known.json"
    status, out = shims("why", "@layers", "--chip", "@Narrow", "--json")
    assert (status, json.loads(out)["version"], json.loads(out)["ok"]) == (1, 1, False)
    assert shims("why", "@layers", "--chip", "@Narrow", *known)[0] == 0
    assert shims("why", "@layers", "--chip", "@Narrow", *known)[0] == 0
    status, out = shims("why", "@layers", "--chip", "@Sketch", *known)
    assert status == 1
    assert f"worse: {DOWN}: kernel -> emulated" in out
    status, out = shims("why", "@layers", "--chip", "@Faulty", *known)
    assert status == 0
    assert f"better: {UP}: refused -> kernel" in out
    assert shims("why", "@layers", "--chip", "@Faulty", "--measure", *known)[0] == 1


def test_a_baseline_made_without_measuring_does_not_pass_for_a_measurement(shims, tmp_path):
    command = "why", "@products", "--chip", "@Wired", "--baseline", tmp_path / "known.json"
    assert [shims(*command, *more)[0] for more in ((), ("--require", "measurement"), ("--measure",))] == [0, 1, 0]


def test_bad_arguments(llama):
    with pytest.raises(ShimsError, match="unknown rung 'kernels'"):
        why(products(), Sketch(), require="kernels")
    with pytest.raises(ShimsError, match="past the maximum"):
        why(llama, Sketch(), context=5000)
    with pytest.raises(ShimsError, match="a Model or a TensorGraph, not str"):
        why("model", Sketch())
