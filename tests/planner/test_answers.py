"""How the planner takes a chip's answers: good ones, missing ones and wrong ones."""

import re
from typing import assert_never

import numpy as np
import pytest

from shims import (
    ONE_WORD,
    Before,
    ChipRule,
    ClassId,
    Contract,
    Decompose,
    DType,
    End,
    Fits,
    GraphBuilder,
    HostLink,
    Native,
    PlanError,
    QuantFormat,
    Refuse,
    ShimsError,
    ops,
    plan,
    rule,
)
from tests.support.graphs import BASE, Linked, Scripted, decided, graph_of, mnemonics, normal, planned

X = normal(2, 32)


def softmax(b, x):
    return b.softmax(x)


class Older(Scripted):
    """Written before some classes existed."""

    def __init__(self, *unknown, question="supports"):
        super().__init__()
        self.unknown, self.question = unknown, question

    def supports(self, cls):
        return assert_never(cls) if cls in self.unknown and self.question == "supports" else Native()

    def fits(self, op, g):
        return assert_never(op.cls) if op.cls in self.unknown else super().fits(op, g)

    def activation(self, consumer, operand, g):
        return assert_never(consumer.cls) if consumer.cls in self.unknown else None


def test_a_class_that_is_not_native_is_decomposed():
    made = planned(softmax, Scripted(BASE), x=X)
    assert mnemonics(made) == ["reduce", "sub", "exp", "reduce", "div"]
    assert decided(made, "SOFTMAX") == [("decomposed", "the chip decomposes SOFTMAX")]


def test_an_op_that_does_not_fit_is_decomposed_and_its_neighbour_is_not():
    chip = Scripted(fits=lambda op: isinstance(op, ops.Softmax) and op.axis == 0 and Refuse("rows only"))
    made = planned(lambda b, x: b.softmax(b.softmax(x, 0), 1), chip, x=X)
    assert mnemonics(made).count("softmax") == 1
    assert decided(made, "SOFTMAX")[0] == ("decomposed", "rows only")


def test_a_refused_class_is_not_decomposed():
    with pytest.raises(PlanError, match="scripted cannot run SOFTMAX: never"):
        planned(softmax, Scripted(answers={ClassId.SOFTMAX: Refuse("never")}), x=X)


def test_a_base_class_has_no_parts():
    with pytest.raises(PlanError, match="the chip decomposes ELEMENTWISE, but a base class has no parts"):
        planned(lambda b, x: -x, Scripted(answers={ClassId.ELEMENTWISE: Decompose()}), x=X)


def test_one_error_lists_every_op_that_cannot_run():
    b = GraphBuilder()
    x = b.input("x", (2, 2))
    for layer in range(3):
        with b.scope(f"layers.{layer}"):
            x = b.matmul(x, x)
    with b.scope("head"):
        y = b.softmax(x)
    chip = Scripted(BASE, {ClassId.PRODUCT: Refuse("no array")}, lambda op: op.mnemonic == "exp" and Refuse("no table"))
    with pytest.raises(PlanError) as caught:
        plan(b.build({"y": y}), chip)
    assert str(caught.value).splitlines() == [
        "4 ops cannot run:",
        "  layers.0: scripted cannot run PRODUCT: no array",
        "    and so for layers.1, layers.2",
        "  head/softmax: scripted cannot run ELEMENTWISE: no table",
    ]
    assert [refusal.op.mnemonic for refusal in caught.value.refusals] == ["mat_mul"] * 3 + ["exp"]


@pytest.mark.parametrize("question", ["supports", "fits"])
def test_a_chip_older_than_a_class(question):
    made = planned(softmax, Older(ClassId.SOFTMAX, ClassId.ELEMENTWISE_CHAIN, question=question), x=X)
    assert "decomposed SOFTMAX at softmax(f32[2, 32], axis=1): the chip has no answer for SOFTMAX" in made.explain()
    assert decided(made, "elementwise_chain") == [("refused", "the chip has no answer for ELEMENTWISE_CHAIN")]
    with pytest.raises(PlanError, match="cannot run ELEMENTWISE: the chip has no answer for ELEMENTWISE"):
        planned(lambda b, x: -x, Older(ClassId.ELEMENTWISE, question=question), x=X)


def test_a_chip_older_than_an_op_of_a_class_that_it_knows():
    chip = Scripted(fits=lambda op: isinstance(op, ops.Neg) and assert_never(op))
    with pytest.raises(PlanError, match=r"cannot run ELEMENTWISE: the chip has no answer for neg$"):
        planned(lambda b, x: -x, chip, x=X)


@pytest.mark.parametrize(("unmatched", "name"), [(lambda op: op.cls, "SOFTMAX"), (lambda op: op, "softmax")])
def test_no_answer_from_activation_is_on_record_once(unmatched, name):
    def activation(op, operand):
        return assert_never(unmatched(op)) if op.mnemonic == "softmax" else (ONE_WORD, None)[operand]

    chip = Scripted(BASE | {ClassId.SOFTMAX}, activation=activation)
    made = plan(graph_of(lambda b, x: b.linear(b.softmax(x), x), x=X), chip)
    assert mnemonics(made) == ["softmax", "quantize", "linear"]
    reason = f"in activation(), the chip has no answer for {name}, so it reads plain values"
    assert decided(made, "SOFTMAX")[0] == ("unanswered", reason)
    assert "unanswered SOFTMAX x1" in made.summary()


@pytest.mark.parametrize("question", ["supports", "fits", "activation"])
@pytest.mark.parametrize("unmatched", [DType.F32, ClassId.TOP_K, "softmax"], ids=["dtype", "another class", "text"])
def test_assert_never_on_anything_else_is_a_fault(question, unmatched):
    chip = Scripted()
    setattr(chip, question, lambda *_: assert_never(unmatched))
    with pytest.raises(PlanError, match=rf"scripted: .* failed on .*but got: {re.escape(repr(unmatched))}"):
        planned(softmax, chip, x=X)


def test_assert_never_on_an_op_that_only_looks_the_same_is_a_fault():
    with pytest.raises(PlanError, match=r"fits\(\) failed on <softmax"):
        planned(softmax, Scripted(fits=lambda op: assert_never(ops.Softmax(op.x, op.axis))), x=X)


def test_an_assertion_of_the_chips_own_is_a_fault_and_no_answer():
    def fits(op):
        raise AssertionError("the width is odd")

    with pytest.raises(PlanError, match=r"scripted: fits\(\) failed on <softmax .*AssertionError: the width is odd"):
        planned(softmax, Scripted(fits=fits), x=X)


@pytest.mark.parametrize(
    ("chip", "message"),
    [
        (Scripted, "Scripted is a class: pass an instance"),
        ("lane", "str is not a chip: it lacks name, supports"),
        (Scripted(answers={ClassId.GATHER: True}), "supports() answered True, not Native(...)"),
        (Scripted(answers={ClassId.GATHER: Native}), "supports() answered <class"),
        (Scripted(answers={ClassId.GATHER: None}), "the chip has no answer for GATHER"),
        (Scripted(fits=lambda op: "yes"), "fits() answered 'yes', not Fits(...) or Refuse(...)"),
        (Scripted(activation=lambda op, operand: "int8"), "activation() answered 'int8'"),
        (Scripted(activation=lambda op, operand: ONE_WORD), "scripted: activation() answered i8/32 for operand 1 of"),
        (Scripted(contract="f32"), "numerics() answered 'f32'"),
        (Scripted(rules=None), "scripted: rules() failed"),
    ],
)
def test_a_wrong_answer_is_named(chip, message):
    with pytest.raises(PlanError, match=re.escape(message)):
        plan(graph_of(lambda b, x, i: b.gather(x, i), x=X, i=np.int32([0])), chip)


def test_a_value_is_quantized_once_for_each_form_and_a_constant_is_stored_so():
    by_channel, w = QuantFormat(scale_by="channel"), normal(4, 32)
    chip = Scripted(BASE, activation=lambda op, i: (ONE_WORD, by_channel)[i] if op.mnemonic == "linear" else None)
    made = plan(graph_of(lambda b, x: b.linear(x, b.constant(w)) + b.linear(x, b.constant(2 * w)), x=X), chip)
    assert mnemonics(made) == ["quantize", "linear", "linear", "add"]
    np.testing.assert_allclose(made.run({"x": X})["y"], 3 * ONE_WORD.round(X) @ by_channel.round(w).T, 1e-12)


def test_a_chip_that_asks_for_a_form_must_be_able_to_make_it():
    chip = Scripted(answers={ClassId.QUANTIZE: Refuse("no rounder")}, activation=lambda op, operand: ONE_WORD)
    with pytest.raises(PlanError, match="cannot run QUANTIZE: no rounder"):
        planned(softmax, chip, x=X)


def test_state_is_kept_as_the_contract_says():
    def remember(b, x):
        roles = {role: b.state(role, (2, 32), role=role) for role in ("cache", "recurrent")}
        return {name: -b.update(state, x) for name, state in (roles | {"plain": b.state("plain", (2, 32))}).items()}

    made = plan(graph_of(remember, x=X), Scripted(contract=Contract(name="narrow", cache="f16", state="bf16")))
    assert all(y.dtype == np.float32 for y in made.run({"x": X}).values())
    for name, dtype in {"cache": "float16", "recurrent": "bfloat16", "plain": "float32"}.items():
        np.testing.assert_array_equal(np.float32(made.state(name)), np.float32(X.astype(dtype)))


def test_undeclared_numerics_are_reported():
    assert re.search("numerics +undeclared", plan(graph_of(softmax, x=X), Scripted(contract=None)).summary())


def idle(op, g):
    return None


def test_the_spellings_of_a_rule_and_its_place():
    first, second = ChipRule("first", ClassId.MOVE, idle), ChipRule("second", {ClassId.MOVE}, idle)
    assert first.builds == second.builds == rule(ClassId.MOVE)(idle).builds == (ClassId.MOVE,)
    chip = Scripted(rules=[(End, first), (Before(first), second), (End(), rule()(idle))])
    with pytest.raises(PlanError, match=r"second, first, idle, drop_identity"):
        plan(graph_of(softmax, x=X), chip, held="none")


MISTAKES = {
    "as in @rule(ClassId.MOVE)": lambda: rule(idle),
    "'mine' is not a valid ClassId": lambda: rule("mine", ClassId.MOVE),
    "a name, the classes that it builds and a function": lambda: ChipRule("mine", idle, [ClassId.MOVE]),
    "its reason as text": lambda: Refuse(None),
    "a layout for each operand or result, not 'nz'": lambda: Fits(operands="nz"),
    "held is a list of the names of rules": lambda: plan(graph_of(softmax, x=X), Scripted(), held=None),
    "in its contract, unknown class 'SOFTMAX'. Did you mean 'softmax'": lambda: planned(
        softmax, Scripted(contract=Contract(name="", classes={"SOFTMAX": {"result": "f16"}})), x=X
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_declaration_is_named(message):
    with pytest.raises(ShimsError, match=re.escape(message)):
        MISTAKES[message]()


class Lowering(HostLink):
    def __init__(self, *classes):
        super().__init__()
        self.classes = classes

    def lowers(self, cls):
        return cls in self.classes


@pytest.mark.parametrize("cls", [ClassId.ELEMENTWISE_CHAIN, ClassId.PRODUCT_CHAIN])
def test_a_function_newer_than_a_chip_is_kept_out_of_its_chains(cls):
    chip = Linked(Lowering(cls), native=BASE | {cls})
    made = plan(graph_of(lambda b, x: -ops.Erfc(b.linear(x, x)), x=X), chip)
    assert mnemonics(made) == ["linear", "erfc", "neg"]
    assert "do not name erfc" in decided(made, cls)[0][1]


def test_a_chip_with_kernels_is_not_asked_about_a_function_newer_than_it():
    chip = Linked(Lowering(ClassId.ELEMENTWISE), fits=lambda op: {ops.Erf: Fits()}[type(op)])
    made = plan(graph_of(lambda b, x: ops.Erfc(x), x=X), chip, Scripted())
    assert [launch.fallback for launch in made.launches] == [True]
