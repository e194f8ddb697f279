"""The record that the prepare stage keeps, what holds it back, and the constants that it folds."""

import gc
import tracemalloc

import numpy as np
import pytest

from registry import idioms as ix
from registry.rewrites.canonical import CANONICAL
from shims import ClassId, DType, Refuse, Tensor, WeightFormat, ops, plan
from shims.planner.passes.folding import fold_constants
from shims.planner.prepare import with_final_weights
from tests.docs.pages import DOCS, blocks
from tests.planner.test_scale import calls_to_plan, graph_of_size
from tests.support.canonical import weight
from tests.support.graphs import Scripted, decided, graph_of, mnemonics, normal

X = normal(3, 128)


def silu(b, x):
    with b.scope("mlp"):
        return x * ops.Sigmoid(x)


def test_a_rewrite_is_on_record():
    made = plan(graph_of(silu, x=X), Scripted())
    assert (made.decisions[0].stage, str(made.decisions[0])) == ("prepare", "fired spelled_silu at mlp")
    assert [op.name for op in made.graph.ops] == ["mlp"]


def test_a_chip_is_not_given_a_class_that_it_does_not_run():
    made = plan(graph_of(silu, x=X), Scripted(answers={ClassId.ACTIVATION: Refuse("no tables")}))
    assert decided(made, "spelled_silu") == [("refused", "the chip does not run ACTIVATION whole")]
    assert mnemonics(made) == ["chain"]


def test_a_canonical_rule_can_be_held():
    made = plan(graph_of(silu, x=X), Scripted(), held=["spelled_silu"])
    assert decided(made, "spelled_silu") == [("held", "")]
    assert mnemonics(made) == ["chain"]


def test_weights_are_made_final_before_any_chip_is_known():
    graph = with_final_weights(graph_of(lambda b, x: silu(b, ix.matmul(x, weight(128, 4)) * weight(4)), x=X))
    assert [op.mnemonic for op in graph.ops] == ["linear", "sigmoid", "mul"]


def test_the_manual_runs_and_names_every_canonical_rule():
    names = {}
    for _, block in blocks("importing.md"):
        exec(block, names)
    page = (DOCS / "importing.md").read_text("utf-8")
    assert [rule.name for rule in CANONICAL if f"`{rule.name}`" not in page] == []


@pytest.mark.parametrize(("added", "kept"), [(0, False), (-1, True)])
def test_a_mask_of_zeros_is_dropped(added, kept):
    def attending(b, x):
        return ix.attention(x, x, x, ix.constant(np.tri(3, dtype=np.float32) * added))

    made = plan(graph_of(attending, x=X), Scripted())
    assert [op.mask is not None for op in made.graph.ops if isinstance(op, ops.MaskedAttention)] == [kept]


def test_no_weight_is_read():
    def forbidden(start, stop):
        raise AssertionError("read")

    def model(b, x):
        matrix = b.constant(Tensor((128, 64), WeightFormat.F32, forbidden))
        return ix.matmul(x, matrix) * weight(64) * ix.reduce_max(matrix) * ix.reduce_sum(matrix, 0)

    assert "fold_scale x1" in plan(graph_of(model, x=X), Scripted()).explain()


def test_plans_of_two_shapes_fold_equal_weights():
    def folded(rows, scale=2.0):
        def model(b, x):
            return ix.matmul(x, matrix) * ix.constant(np.full(64, scale, np.float32))

        return plan(graph_of(model, x=X[:rows]), Scripted()).graph.ops[0].weight.tensor

    matrix = weight(128, 64)
    assert folded(2) == folded(3) != folded(3, scale=3.0)


@pytest.mark.parametrize("change", [np.transpose, np.negative], ids=["moved", "computed"])
def test_a_folded_weight_is_not_kept_once_it_is_read(change):
    values = normal(700, 500)
    source = ix.constant(values)
    graph = graph_of(lambda b: ix.transpose(source) if change is np.transpose else -source)
    tensor = fold_constants(graph).outputs["y"].tensor
    np.testing.assert_array_equal(tensor.values(), change(values))
    tracemalloc.start()
    try:
        fresh = fold_constants(graph).outputs["y"].tensor
        fresh.values()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < values.nbytes / 10
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(tensor.values(), change(values))


FOLDED = {
    "a sum that loses a term": lambda c, lib: (c + 1e8) - 1e8,
    "a product that overflows": lambda c, lib: c * 3e38 * 10 / 3e38,
    "a quotient": lambda c, lib: lib.floor_divide(c, c * 0 + 0.1),
}


@pytest.mark.parametrize("expression", FOLDED.values(), ids=FOLDED)
def test_constants_fold_as_their_type_computes(expression):
    values = np.array([1, 0.5, 2], np.float32)
    with np.errstate(over="ignore"):
        wanted = expression(values, np)
    graph = graph_of(lambda b: expression(ix.constant(values), ix))
    np.testing.assert_array_equal(fold_constants(graph).outputs["y"].tensor.values(), wanted)


def test_an_index_that_follows_from_constants_is_rounded_as_in_a_run():
    def seventh(b, x):
        return ix.take(x, ix.cast(ix.constant(np.float32(0.7)) * 10, DType.I64))

    x = np.arange(9, dtype=np.float32)
    assert plan(graph_of(seventh, x=x), Scripted()).run({"x": x})["y"] == int(np.float32(0.7) * 10) == 7


def test_rewriting_is_linear():
    def spelled(b, x, size):
        x = ix.transpose(x)
        for _ in range(size // 8):
            x = ix.transpose(ix.matmul(x * ops.Sigmoid(x), weight(2, 2)) * weight(2) + x) * 1
        return x

    small, large = (calls_to_plan(graph_of_size(spelled, size), Scripted()) for size in (128, 512))
    assert large < 4.5 * small
