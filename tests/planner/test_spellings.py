"""A chip that ran an op at the first release still runs it, though its corrected spelling needs more."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from registry import idioms as ix
from shims import ClassId, CustomOp, End, Fits, LaneShim, Refuse, RunError, ops, plan, rule
from shims.torch.aten import lower
from tests.support.graphs import BASE, Scripted, decided, graph_of, mnemonics, normal

aten = torch.ops.aten
X, GRADIENT, INTEGERS = normal(1, 2, 6, 6), normal(1, 2, 3, 3), np.int32([7, -9, 40])
DIVISORS, POOL = np.int32([2, 4, -3]), ([2, 2], [2, 2], [0, 0], False, True, None)
MOVES = {"reshape", "transpose", "slice", "concat", "broadcast"}
POWER = "abs add and cast div equal exp floor less log mul neg not or sub where"
LOG2 = "abs div less log mul round sub where"

# Each with the ops, moves apart, that the first release spelled it in.
CASES = {
    "division": (lambda f, a, b: f(aten.div.Tensor_mode, a, b, rounding_mode="trunc"), [INTEGERS, DIVISORS], "div"),
    "fmod": (lambda f, a, b: f(aten.fmod.Tensor, a, b), [INTEGERS, DIVISORS], "div equal mul sub where"),
    "pool": (lambda f, g, x: f(aten.avg_pool2d_backward.default, g, x, *POOL), [GRADIENT, X], "linear mat_mul"),
    "upsampling": (
        lambda f, g: f(aten.upsample_bilinear2d_backward.default, g, [6, 6], [1, 2, 4, 4], False),
        [X],
        "linear mat_mul",
    ),
    "transposed convolution": (
        lambda f, x, w: f(aten.convolution.default, x, w, None, [2, 1], [1, 0], [1, 1], True, [0, 0], 1),
        [X, normal(2, 3, 4, 3)],
        "conv",
    ),
    "power of two": (lambda f, x: f(aten.pow.Scalar, 2, x), [X], POWER),
    "ldexp": (lambda f, x, by: f(aten.ldexp.Tensor, x, by), [GRADIENT, INTEGERS], POWER),
    "log2": (lambda f, x: f(aten.log2.default, x), [abs(X)], LOG2),
    "std": (lambda f, x: f(aten.std.correction, x, [3]), [X], "div mul reduce sqrt sub"),
    "top k": (lambda f, x: f(aten.topk.default, x, 2)[0], [X], "add and cast gather less mul not top_k where"),
    "cast": (lambda f, x: f(aten._to_copy.default, x, dtype=torch.int8), [X * 9], "cast"),
}


def only(names):
    def fits(op):
        known = op.mnemonic in MOVES | set(names.split()) and (op.type.dtype != "i32" or names != "cast")
        return Fits() if known else Refuse("unknown")

    return Scripted(fits=fits)


def lowered(name):
    call, arrays, _ = CASES[name]
    named = {f"x{place}": array for place, array in enumerate(arrays)}
    return graph_of(lambda b, **x: call(lambda op, *args, **kw: lower(op, args, kw), *x.values()), **named), named


@pytest.mark.parametrize("name", CASES)
def test_a_chip_that_lacks_the_first_spelling_gets_the_second(name):
    (graph, inputs), (call, arrays, names) = lowered(name), CASES[name]
    wanted = call(lambda op, *args, **kw: op(*args, **kw), *map(torch.from_numpy, arrays))
    for chip, refusals in (only(names), 1), (Scripted(), 0):
        made = plan(graph, chip)
        assert len(decided(made, "first spelling")) == refusals
        assert "either" not in mnemonics(made)
        assert_close(torch.from_numpy(made.run(inputs)["y"]).to(wanted.dtype), wanted)


def test_the_loss_is_on_record_and_a_fallback_prevents_it():
    graph, inputs = lowered("division")
    inputs["x1"] = np.int32([2, 0, 1])
    made = plan(graph, only("div"))
    assert "so no ZeroDivisionError is raised" in made.explain()
    assert made.run(inputs)["y"].tolist() == [3, 0, 40]
    with pytest.raises(RunError, match="ZeroDivisionError"):
        plan(graph, only("div"), Scripted()).run(inputs)


def test_a_long_transposed_window_takes_few_ops():
    weight = ix.constant(normal(2, 1, 1024))
    graph = graph_of(lambda b, x: ix.conv_transpose(x, weight, strides=[256]), x=normal(1, 2, 9))
    assert len(plan(graph, LaneShim()).graph.ops) < 30


@pytest.mark.parametrize(("names", "refusals"), [(LOG2, 1), (f"{LOG2} maximum minimum add", 0)])
def test_the_parts_of_a_custom_op_get_one_spelling(names, refusals):
    bits = CustomOp("spellings::bits(Tensor x) -> Tensor", parts=lambda x: ix.log2(x))
    try:
        made = plan(graph_of(lambda b, x: bits(x), x=X), only(names))
        assert len(decided(made, "first spelling")) == refusals
        assert "either" not in mnemonics(made)
        np.testing.assert_allclose(made.run({"x": abs(X)})["y"], np.log2(abs(X)), 1e-5)
    finally:
        bits.remove()


def test_a_chips_own_rule_gets_the_second_spelling():
    @rule(ClassId.ELEMENTWISE, stage="prepare", on=ops.Sqrt)
    def by_logarithm(op, g):
        return ops.Exp(ix.log2(op.x) * (np.log(2) / 2))

    made = plan(graph_of(lambda b, x: ops.Sqrt(x), x=X), Scripted(BASE, rules=[(End, by_logarithm)]))
    assert set(mnemonics(made)) == {*LOG2.split(), "exp"}
    np.testing.assert_allclose(made.run({"x": abs(X)})["y"], np.sqrt(abs(X)), 1e-5)
