"""A chip's own rules of the prepare stage, which run before ops are placed."""

import re
from dataclasses import replace

import numpy as np
import pytest

from registry import idioms as ix
from shims import (
    After,
    Before,
    ChipRule,
    ClassId,
    DType,
    End,
    GraphBuilder,
    PlanError,
    Refuse,
    Rows,
    RuleGraph,
    ShimsError,
    TensorGraph,
    conform,
    ops,
    plan,
    rule,
    why,
)
from tests.planner.test_scale import calls_to_plan, graph_of_size
from tests.support.graphs import BASE, Scripted, assert_same, decided, evaluate, graph_of, mnemonics, normal, planned

X = normal(2, 4)
CODES = np.random.default_rng(0).integers(-128, 128, (3, 16), dtype=np.int8)
WEIGHT = np.random.default_rng(1).integers(-128, 128, (16, 5), dtype=np.int8)
ONE = 1 << 32


def quantized_layer(rows=3):
    """dequantize, linear, quantize. The scales come to 1/255, so no result is a tie."""
    b = GraphBuilder()
    with b.scope("layer"):
        x = ops.Cast(b.input("x", (rows, 16), "i8"), DType.F32) * 0.5
        weight = ops.Cast(ix.transpose(ix.constant(WEIGHT)), DType.F32) * 0.25
        y = ops.Round(ops.Linear(x, weight) / 31.875)
        return b.build({"y": ops.Cast(clamped(y, -128, 127), DType.I8)})


def clamped(x, low, high):
    low, high = (ix.constant(limit, x.type.dtype) for limit in (low, high))
    return ops.Minimum(ops.Maximum(x, low), high)


@rule(ClassId.INTEGER_PRODUCT, ClassId.ELEMENTWISE, stage="prepare", on=ops.Cast)
def integer_linear(op, g):
    """quantize(linear(dequantize(x), dequantize(weight))) = rescale(int_linear(x, weight))"""
    match op.x:
        case ops.Minimum(
            ops.Maximum(ops.Round(ops.Div(ops.Linear(ops.Mul(ops.Cast(x), a), ops.Mul(ops.Cast(weight), b)), c)))
        ):
            multiplier = round(ONE * g.number(a) * g.number(b) / g.number(c))
            scaled = ops.Cast(ops.IntLinear(x, weight), DType.I64) * multiplier + (128 * ONE + ONE // 2)
            return ops.Cast(clamped(scaled, 0, 255 * ONE) / ONE - 128, DType.I8)
    return None


def no_floats(op):
    if any(x.type.dtype.is_float for x in (*op.operands, *op.results)):
        return Refuse("it has no floats")
    return isinstance(op, ops.IntLinear) and not isinstance(op.weight, ops.Constant) and Refuse("weights are fixed")


def integer_chip(own=integer_linear, **script):
    return Scripted(fits=no_floats, rules=[(End, own)], **script)


@pytest.mark.parametrize("rows", [3, Rows(1, 8)], ids=["fixed", "ranged"])
def test_a_chip_without_floats_runs_a_quantized_layer(rows):
    graph = quantized_layer(rows)
    made = plan(graph, integer_chip(native=BASE | {ClassId.INTEGER_PRODUCT}))
    assert "int_linear" in mnemonics(made)
    assert (made.decisions[0].stage, str(made.decisions[0])) == ("prepare", "fired integer_linear at layer")
    wanted = evaluate(graph, {"x": CODES})["y"]
    assert len(np.unique(wanted)) > 10
    np.testing.assert_array_equal(made.run({"x": CODES})["y"], wanted)


def test_after_placement_it_is_too_late():
    with pytest.raises(PlanError, match="cannot run PRODUCT: it has no floats"):
        plan(quantized_layer(), integer_chip(replace(integer_linear, stage="optimize")))


def test_it_can_be_held():
    made = plan(quantized_layer(), integer_chip(), Scripted(), held="integer_linear")
    assert decided(made, "integer_linear") == [("held", "")]
    assert "int_linear" not in mnemonics(made)


@pytest.mark.parametrize(
    ("script", "held", "line"),
    [
        ({}, ["integer_linear"], "held integer_linear at layer"),
        ({"answers": {ClassId.INTEGER_PRODUCT: Refuse("no array")}}, [], "refused integer_linear at layer: no array"),
    ],
)
def test_the_error_for_ops_that_it_would_have_replaced_names_it(script, held, line):
    with pytest.raises(PlanError, match="it has no floats") as error:
        plan(quantized_layer(), integer_chip(**script), held=held)
    assert str(error.value).endswith(f"did not fire: {line}") and error.value.refusals


def test_the_error_for_other_ops_does_not():
    graph = quantized_layer()
    graph = TensorGraph(graph.inputs, {"y": ops.Abs(graph.outputs["y"])})
    chip = Scripted(fits=lambda op: isinstance(op, ops.Abs) and Refuse("no abs"), rules=[(End, integer_linear)])
    with pytest.raises(PlanError, match=r"no abs$"):
        plan(graph, chip, held="integer_linear")


def test_the_chip_is_asked_about_what_it_builds():
    made = plan(quantized_layer(), integer_chip(answers={ClassId.INTEGER_PRODUCT: Refuse("no array")}), Scripted())
    assert decided(made, "integer_linear") == [("refused", "no array")]


@pytest.mark.parametrize(
    ("answers", "pin", "decision"),
    [
        ({ClassId.PRODUCT: Refuse("no array")}, None, ("fired", "")),
        ({}, {"layer": "fallback"}, ("fired", "")),
        ({}, None, ("refused", "scripted runs its parts as they are")),
        ({ClassId.PRODUCT: Refuse("no array")}, {"layer:round": "chip"}, ("refused", "one of its parts is pinned to")),
    ],
    ids=["needed", "pinned", "needless", "pinned away"],
)
def test_a_fallbacks_rule_rewrites_only_what_would_come_to_it(answers, pin, decision):
    graph = quantized_layer()
    made = plan(graph, Scripted(answers=answers), Scripted(rules=[(End, integer_linear)]), pin=pin)
    ((outcome, reason),) = decided(made, "integer_linear")
    assert (outcome, reason.removesuffix(" scripted")) == decision
    assert_same(made.run({"x": CODES}), evaluate(graph, {"x": CODES}))


def test_why_sees_it():
    report = why(quantized_layer(), integer_chip(native=BASE | {ClassId.INTEGER_PRODUCT}))
    assert {case.cls for case in report.cases} == {ClassId.INTEGER_PRODUCT, ClassId.ELEMENTWISE}
    assert "refused" not in {case.outcome for case in report.cases}


@rule(ClassId.ELEMENTWISE, stage="prepare", on=ops.Mul)
def silu_by_tanh(op, g):
    """x * sigmoid(x) = x * (tanh(x / 2) + 1) / 2"""
    match op:
        case ops.Mul(x, ops.Sigmoid(same)) if x is same:
            return x * (ops.Tanh(x * 0.5) + 1) * 0.5
    return None


@rule(ClassId.ELEMENTWISE, stage="prepare", on=ops.Sqrt)
def root_of_square(op, g):
    """sqrt(x * x) = x, which is wrong"""
    return op.x.a if isinstance(op.x, ops.Mul) and op.x.a is op.x.b else None


def test_conform_checks_it_on_a_chip_that_refuses_what_it_matches():
    report = conform(integer_chip(), parts=["rules"], source=quantized_layer())
    assert report.ok and report.rules == {"integer_linear": 1}, str(report)


def test_conform_finds_a_wrong_one():
    graph = graph_of(lambda b, x: ops.Sqrt(x * x), x=X)
    report = conform(Scripted(rules=[(End, root_of_square)]), parts=["rules"], source=graph)
    assert "the rule root_of_square changes" in report.failures[0].reason


@pytest.mark.parametrize(
    ("place", "fired"),
    [(Before("spelled_silu"), "silu_by_tanh"), (After("spelled_silu"), "spelled_silu"), (End, "spelled_silu")],
)
def test_the_earlier_rule_wins(place, fired):
    made = planned(lambda b, x: x * 1 * ops.Sigmoid(x), Scripted(rules=[(place, silu_by_tanh)]), x=X)
    assert [each.subject for each in made.decisions if each.stage == "prepare"] == ["drop_identity", fired]


@pytest.mark.parametrize(
    ("place", "own", "message"),
    [
        (Before("add_norm"), silu_by_tanh, "it is a rule of the prepare stage, but 'add_norm' is one of optimize"),
        (After("fold_scale"), replace(silu_by_tanh, stage="optimize"), "but 'fold_scale' is one of prepare"),
        (End, replace(silu_by_tanh, name="fold_scale"), "there is already a rule named 'fold_scale'"),
    ],
)
def test_a_bad_table(place, own, message):
    with pytest.raises(PlanError, match=re.escape(message)):
        plan(quantized_layer(), Scripted(rules=[(place, own)]))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"stage": "perpare"}, "unknown stage 'perpare'. Did you mean"), ({"on": ClassId.MOVE}, "on= takes types of op")],
)
def test_a_bad_declaration(options, message):
    with pytest.raises(ShimsError, match=message):
        ChipRule("mine", (), silu_by_tanh.propose, **options)


def test_a_value_needed_elsewhere_is_not_rewritten_away():
    def model(b, x):
        gate = ops.Sigmoid(x)
        return {"y": x * gate, "gate": gate}

    made = planned(model, Scripted(rules=[(Before("spelled_silu"), silu_by_tanh)]), x=X)
    assert decided(made, "silu_by_tanh") == [("refused", "the result of sigmoid is needed elsewhere too")]


def test_it_sees_the_whole_graph_and_may_replace_several_values():
    @rule(ClassId.ELEMENTWISE, stage="prepare", on=ops.Sub)
    def opposite(op, g):
        """a - b and b - a, where both are outputs"""
        for other in g.users(op.a):
            if isinstance(other, ops.Sub) and other.operands == (op.b, op.a) and g.leaves(other):
                difference = op.a + -op.b
                return {op: difference, other: -difference}
        return None

    made = planned(lambda b, x, y: {"p": x - y, "q": y - x}, Scripted(BASE, rules=[(End, opposite)]), x=X, y=2 * X)
    assert mnemonics(made) == ["neg", "add", "neg"]
    assert decided(made, "opposite") == [("fired", "")]


def test_what_a_rule_can_tell_about_constants():
    b = GraphBuilder()
    x, small, large = b.input("x", (2,)), -b.constant([1.0, 2.0]), b.constant(np.zeros((5000, 2)))
    scaled = x * small
    g = RuleGraph(b.build({"y": scaled + large, "scaled": scaled, "z": x * (half := ix.full((2,), 0.5, DType.F32))}))
    assert g.values(small).tolist() == [-1, -2] and g.number(half) == 0.5
    assert g.values(large) is g.values(scaled) is g.number(small) is None
    assert {small, large} <= g.constants and scaled not in g.constants
    assert g.shared == {x, scaled}


def test_a_rule_that_undoes_a_canonical_one():
    @rule(ClassId.ELEMENTWISE, stage="prepare", on=ops.Activate)
    def spell_out(op, g):
        return op.x * ops.Sigmoid(op.x)

    graph, chip = graph_of(lambda b, x: b.activate(x, "silu"), x=X), Scripted(BASE | {ClassId.ACTIVATION})
    chip.rules = lambda: [(End, spell_out)]
    with pytest.raises(PlanError, match=r"never settle\. Still rewriting: (?=.*spell_out)(?=.*spelled_silu)"):
        plan(graph, chip)
    assert mnemonics(plan(graph, chip, held="spelled_silu")) == ["sigmoid", "mul"]


def test_the_work_is_linear():
    def gates(b, x, size):
        for _ in range(size // 2):
            x = x * ops.Sigmoid(x)
        return x

    chip = Scripted(BASE, rules=[(Before("spelled_silu"), silu_by_tanh)])
    small, large = (calls_to_plan(graph_of_size(gates, size), chip) for size in (32, 128))
    assert large < 4.5 * small
