"""A chip's own rules, and what the planner checks for every rule."""

import re

import pytest

from shims import After, Before, ClassId, End, PlanError, Refuse, ops, plan, rule
from shims.planner.chip import Chip
from tests.support.graphs import BASE, Scripted, decided, graph_of, mnemonics, normal, planned

X = normal(2, 4)


def named_rule(name, propose=lambda op, g: None, builds=(ClassId.ELEMENTWISE,)):
    propose.__name__ = name
    return rule(*builds)(propose)


@rule(ClassId.ELEMENTWISE)
def add_negative(op, g):
    """a + -b = a - b"""
    match op:
        case ops.Add(a, ops.Neg(b)):
            return a - b
    return None


@rule(ClassId.ELEMENTWISE)
def spell_subtraction(op, g):
    """a - b = a + -b"""
    return op.a + -op.b if isinstance(op, ops.Sub) else None


def test_rules_take_their_places():
    places = [Before("add_norm"), After("add_norm"), End(), After("add_norm"), Before("b"), Before("add_norm")]
    table = [
        each.name for each in Chip(Scripted(rules=list(zip(places, map(named_rule, "abcdef"), strict=True)))).table
    ]
    assert table[table.index("a") :][:7] == ["a", "f", "add_norm", "e", "b", "d", "residual_epilogue"]
    assert table[table.index("gated_quant") + 1] == "c"


@pytest.mark.parametrize(
    ("place", "result"), [(Before("elementwise_chain"), "sub"), (After("elementwise_chain"), "chain"), (End(), "chain")]
)
def test_the_earlier_rule_wins(place, result):
    assert mnemonics(planned(lambda b, x, y: x + -y, Scripted(rules=[(place, add_negative)]), x=X, y=2 * X)) == [result]


@pytest.mark.parametrize(
    ("rules", "held", "message"),
    [
        ([(After("add_nrom"), add_negative)], [], "cannot place 'add_negative': unknown rule 'add_nrom'. Did you mean"),
        ([(End(), named_rule("add_norm"))], [], "there is already a rule named 'add_norm'"),
        ([(After, add_negative)], [], "rules() answered <class"),
        ([(End(), add_negative.propose)], [], "rules() gave add_negative, which is no rule: make one with @rule"),
        ([add_negative], [], "each rule with its place"),
        ([(End(), add_negative)], "nothing", "gated_quant, add_negative, drop_identity"),
    ],
)
def test_a_bad_table(rules, held, message):
    with pytest.raises(PlanError, match=re.escape(message)):
        plan(graph_of(lambda b, x: -x, x=X), Scripted(rules=rules), held=held)


@pytest.mark.parametrize(
    ("propose", "message"),
    [
        (lambda op, g: 3, "rule 'bad' returned 3, not a value"),
        (lambda op, g: ops.Less(op.x, op.x), "it must be in the graph and keep its type"),
        (lambda op, g: {ops.Abs(op.x): op.x}, "it must be in the graph and keep its type"),
        (lambda op, g: ops.Softmax(op.x, 0), "built SOFTMAX, which is not among the classes that it declares"),
        (lambda op, g: op.y, "bad() failed on <neg"),
        (lambda op, g: ops.Not(op.x), "scripted: at neg, rule 'bad' built an op that is not well formed: not("),
    ],
)
def test_a_faulty_rule_is_named(propose, message):
    with pytest.raises(PlanError, match=re.escape(message)):
        planned(lambda b, x: -x, Scripted(rules=[(End(), named_rule("bad", propose))]), x=X)


def test_rules_that_undo_each_other():
    chip = Scripted(BASE, rules=[(End(), add_negative), (End(), spell_subtraction)])
    graph = graph_of(lambda b, x, y: x - y, x=X, y=X)
    with pytest.raises(PlanError, match=r"never settle\. Still rewriting: add_negative, spell_subtraction"):
        plan(graph, chip)
    assert mnemonics(plan(graph, chip, held="spell_subtraction")) == ["sub"]


def test_a_rule_that_grows_the_graph_for_ever():
    grow = named_rule("grow", lambda op, g: ops.Neg(ops.Neg(ops.Neg(op.x))))
    with pytest.raises(PlanError, match="Still rewriting: grow"):
        planned(lambda b, x: -x, Scripted(BASE, rules=[(End(), grow)]), x=X)


def test_a_refusal_is_on_record_once_with_the_chips_reason():
    chip = Scripted(fits=lambda op: isinstance(op, ops.AddNorm) and Refuse("one port"))
    made = planned(lambda b, x, g: ops.Exp(-b.rms_norm(x + x, g)), chip, x=X, g=X[0])
    assert decided(made, "add_norm") == [("refused", "one port")]
    assert mnemonics(made) == ["add", "rms_norm", "chain"]


def test_a_value_needed_elsewhere_is_not_fused_away():
    made = planned(lambda b, x: {"y": (p := b.linear(x, x)) + b.constant(X[0, :2]), "p": p}, Scripted(), x=X)
    assert decided(made, "bias_epilogue") == [("refused", "the result of linear is needed elsewhere too")]


def test_a_fusion_that_would_close_a_cycle():
    made = planned(lambda b, x: b.rms_norm(total := x + x, b.softmax(total)), Scripted(), x=X[0])
    assert decided(made, "add_norm") == [("refused", "one of its results is needed before all its operands are ready")]


def test_two_fusions_that_would_close_a_cycle_only_together():
    def crossed(b, x, y):
        first, second = x + x, y + y
        return {"a": b.rms_norm(first, b.softmax(second)), "b": b.rms_norm(second, b.softmax(first))}

    assert mnemonics(planned(crossed, Scripted(), x=X[0], y=X[1])).count("add_norm") == 1


def test_prepare_folds_shares_and_drops():
    def wasteful(b, x, y):
        ops.Log(x)
        return b.reshape(x * y, X.shape) + (ops.Sqrt(b.constant(4.0)) * b.constant(X)) * (y * x)

    assert mnemonics(planned(wasteful, Scripted(BASE), x=X, y=-X)) == ["mul", "mul", "add"]
