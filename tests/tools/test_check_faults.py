"""Faults that leave every result within its worst-case bound, and must fail a check all the same."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

from shims import (
    ClassId,
    Contract,
    DType,
    End,
    HostLink,
    LaneShim,
    Plain,
    PythonLaunch,
    Refuse,
    ShimsError,
    check,
    load,
    ops,
    plan,
    rule,
    write_html,
)
from shims.cli import main
from tests.support.checkpoints import save_llama
from tests.support.graphs import BASE, Linked, Scripted, graph_of, normal

F32 = Contract(name="F32")


class Kernels(HostLink):
    """Each function takes an op's operands and its result. `also` gives further places that it is handed."""

    def __init__(self, functions, also=lambda op, at: ()):
        super().__init__()
        self.functions, self.also = functions, also

    def lowers(self, cls):
        return cls in self.functions

    def lower(self, op, at):
        return [PythonLaunch(self.functions[op.cls], (*at.operands, *at.results, *self.also(op, at)))]


def chip(functions, **options):
    return Linked(Kernels(functions, **options), native=BASE | {ClassId.SOFTMAX}, contract=F32)


def matmul(x, weight, out):
    out[...] = x @ weight.T


def long_matmul():
    return graph_of(lambda b, x: b.linear(x, b.constant(normal(16, 14336))), x=normal(2, 14336))


class OnePercentOff(Linked):
    def __init__(self):
        kernels = Kernels({ClassId.PRODUCT: lambda x, weight, out: matmul(x * np.float32(1.01), weight, out)})
        super().__init__(kernels, native=BASE, contract=F32)


def command(capsys, *words):
    with pytest.raises(SystemExit) as exit:
        main(["check", *map(str, words)])
    return exit.value.code, *capsys.readouterr()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_llama(path := tmp_path_factory.mktemp("model"), num_hidden_layers=2)
    return path


def test_the_report_names_the_test_and_one_flag_leaves_it_out(capsys):
    words = f"{__name__}:long_matmul", "--chip", f"{__name__}:OnePercentOff"
    status, out, _ = command(capsys, *words)
    assert status == 1 and "BROKEN: bias" in out and "off by +0.01 of itself" in out
    status, out, _ = command(capsys, *words, "--worst-case-only", "--json")
    (loose,) = json.loads(out)["plans"][0]["launches"]
    (tight,) = check(long_matmul(), chip({ClassId.PRODUCT: matmul})).plans[0].launches
    assert status == 0 and tight.within and tight.failed is None and tight.detects < 1e-3 < 1e-2 < loose["detects"]


def test_a_softmax_that_overwrites_its_operand():
    def softmax(x, out):
        out[...] = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
        x[...] = np.nan

    graph = graph_of(lambda b, x: b.softmax(x) + x, x=normal(2, 8))
    report = check(graph, chip({ClassId.SOFTMAX: softmax}))
    assert report.first_broken == "main/softmax" and report.broken["main/softmax"].failed == "stray write"
    assert "the first of them in its operand 0" in str(report)
    assert [fault.key for fault in report.faults] == ["main outputs"]
    assert not check(graph, chip({ClassId.SOFTMAX: softmax}), launch="softmax").ok


@pytest.mark.parametrize("victim", [0, 2], ids=["already read", "yet to be read"])
def test_a_write_to_another_launchs_weight_is_traced_to_its_maker(victim):
    def spoil(x, weight, out, *other):
        matmul(x, weight, out)
        for array in other:
            array[0, 0] = 7

    def neighbour(op, at):
        own = at[op.weight]
        buffer = replace(own.buffer, offset=victim * own.buffer.offset)
        return [replace(own, buffer=buffer)] if op.name == "1" else []

    def model(b, x):
        for number in range(3):
            with b.scope(str(number)):
                x = b.linear(x, b.constant(normal(16, 16, seed=number)))
        return x

    report = check(graph_of(model, x=normal(2, 16)), chip({ClassId.PRODUCT: spoil}, also=neighbour))
    assert report.first_broken == "main/1:linear" and not report.faults
    assert f"in the weight at byte {victim * 1024:,}" in report.broken["main/1:linear"].reason


def test_outputs_that_overflow_fail_and_the_launch_that_began_it_is_named(tmp_path):
    def model(b, x):
        with b.scope("harmless"):
            x = x * b.softmax(b.where(ops.Less(x, x * 0), x * 1e9, x))
        with b.scope("culprit"):
            x = x * 1e6
        return x * 1e-6

    graph, half = (
        graph_of(model, x=normal(2, 16)),
        Scripted(BASE, contract=Contract(name="F16", default={"result": "f16"})),
    )
    report = check(graph, half)
    assert not report.broken and not report.ok and report.plans[0].end.not_finite
    assert "the first launch to make one is main/culprit:mul" in str(report)
    assert report.findings()["main outputs"] == "failed"
    write_html(tmp_path / "page.html", {"main": plan(graph, half)}, report)
    assert "main/culprit:mul" in (tmp_path / "page.html").read_text()


def test_nan_that_the_reference_has_too_is_no_fault():
    assert check(graph_of(lambda b, x: ops.Log(x), x=normal(8)), LaneShim()).ok


@rule(ClassId.RMS_NORM, on=ops.RmsNorm)
def careless(op, g):
    return ops.RmsNorm(op.x, op.gain, 0) if op.eps else None


@rule(ClassId.ELEMENTWISE, on=ops.Sub)
def sound(op, g):
    return op.a + -op.b


def test_a_rule_that_changes_the_result_is_named_among_sound_ones():
    graph = graph_of(lambda b, x: b.rms_norm(x - x * 0.9, b.constant(normal(32))), x=normal(4, 32))
    shim = Scripted(BASE | {ClassId.RMS_NORM}, rules=[(End, sound), (End, careless)], contract=F32)
    report = check(graph, shim)
    assert not report.broken and [fault.key for fault in report.faults] == ["rule careless"] and not report.ok
    assert check(graph, shim, held=["careless"]).ok


@rule(ClassId.ELEMENTWISE, on=ops.Div)
def by_reciprocal(op, g):
    return op.a * (1 / 0.03)


def test_a_rule_is_not_blamed_for_a_code_that_lies_a_rounding_from_a_tie():
    exact, folded = np.float64(np.float32(0.03)), np.float64(np.float32(1 / 0.03))
    x = np.float32((np.arange(1000) + 0.5) * exact)
    flips = x[np.rint(x / exact) != np.rint(x * folded)]
    shim = Scripted(BASE, rules=[(End, by_reciprocal)], contract=F32)
    graph = graph_of(lambda b, x: ops.Round(x / 0.03), x=x[:1])
    assert {check(graph, shim, inputs={"x": [near]}).ok for near in flips[:20]} == {True}
    assert not check(graph_of(lambda b, x: ops.Round(x / 0.0301), x=x), shim, inputs={"x": x}).ok


def test_nor_for_what_a_layout_loses_of_the_inputs():
    class Narrow(Kernels):
        def layout(self, type):
            return Plain(type, DType.F16)

    contract = Contract(name="F16", default={"operands": "f16", "result": "f16"})
    shim = Linked(Narrow({}), native=BASE, rules=[(End, sound)], contract=contract)
    assert check(graph_of(lambda b, x, z: x - z, x=normal(4, 32), z=normal(4, 32)), shim).ok


def test_a_rule_that_the_chip_cannot_do_without_is_blamed_only_if_no_other_is_guilty(monkeypatch):
    graph = graph_of(lambda b, x: b.rms_norm(x - x * 0.9, b.constant(normal(32))), x=normal(4, 32))

    def fits(op):
        return Refuse("it cannot subtract") if isinstance(op, ops.Sub) else None

    def faults(difference, *others):
        @rule(stage="prepare", on=ops.Sub)
        def subtract(op, g):
            return difference(op.a, op.b)

        rules = subtract, *others
        shim = Scripted(BASE | {ClassId.RMS_NORM}, rules=[(End, each) for each in rules], fits=fits, contract=F32)
        return [fault.key for fault in check(graph, shim).faults]

    assert faults(lambda a, b: a + b) == ["rule subtract"]
    monkeypatch.setattr("shims.tools.check.rewrites.SHARED_RULES", {"optimize": (careless,)})
    assert faults(lambda a, b: a + -b, careless) == ["rule careless"]


def test_a_change_that_no_one_rule_explains_fails_too():
    @rule(ClassId.RMS_NORM, on=ops.RmsNorm)
    def understudy(op, g):
        return ops.RmsNorm(op.x, op.gain, 0) if op.eps else None

    graph = graph_of(lambda b, x: b.rms_norm(x - x * 0.9, b.constant(normal(32))), x=normal(4, 32))
    shim = Scripted(BASE | {ClassId.RMS_NORM}, rules=[(End, careless), (End, understudy)], contract=F32)
    report = check(graph, shim)
    assert not report.ok and "FAILED planning: in exact arithmetic it moves the outputs" in str(report)
    assert check(graph, shim, held=["careless", "understudy"]).ok


def test_but_not_one_that_the_constants_of_a_decomposition_make():
    x = np.float32([-4.9, -5])
    graph = graph_of(lambda b, x: ops.Activate(x, "gelu"), x=x)
    assert check(graph, Scripted(BASE, contract=F32), inputs={"x": x}).ok


def test_a_rule_is_named_in_a_model(folder):
    shim = Scripted(BASE | {ClassId.RMS_NORM}, rules=[(End, careless)], contract=F32)
    assert [fault.key for fault in check(load(folder), shim, tokens=4, context=8).faults] == ["rule careless"]


def test_limits_gate_the_end_to_end_figures(folder, capsys):
    words = folder, "--context", 8, "--chip", "tests.support.paper:Foreign"
    end = json.loads(command(capsys, *words, "--json")[1])["plans"][0]["end"]
    for flag, what, figure in ("--max-kl", "KL", end["kl"]), ("--max-drift", "drift", end["drift"]):
        status, out, _ = command(capsys, *words, flag, figure / 2)
        assert status == 1 and f"FAILED wide {what}: {figure:.3g} is above the limit" in out
        assert command(capsys, *words, flag, figure * 100)[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_kl": 1}, "only a language model"),
        ({"max_drift": float("nan")}, "a number from 0 up"),
        ({"max_drift": 1, "launch": "linear"}, "checked alone"),
    ],
)
def test_limits_that_cannot_apply_are_refused(options, message):
    with pytest.raises(ShimsError, match=message):
        check(long_matmul(), LaneShim(), **options)


SEEDS = itertools.count()


def never_the_same():
    """As a function that builds a network with its initial weights is."""
    return graph_of(lambda b, x: b.linear(x, b.constant(normal(16, 1024, seed=next(SEEDS)))), x=normal(2, 1024))


def test_the_loss_from_reencoding_the_weights_is_shown(folder, capsys):
    def loss(*words):
        status, out, _ = command(capsys, *words, "--chip", "reference", "--json")
        assert status == 0
        return json.loads(out)["reencoding"]

    model = folder, "--context", 8
    assert loss(*model) is None
    assert 0 < loss(*model, "--weights", "q8_0")["kl"] < loss(*model, "--weights", "q4_0")["kl"]
    assert 0.05 < loss(f"{__name__}:never_the_same", "--weights", "q4_0")["drift"] < 0.15
