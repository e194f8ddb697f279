"""A model's own quantize and dequantize: against onnxruntime, and as chips that do not know them see them."""

from typing import assert_never

import numpy as np
import pytest

from registry import idioms as ix
from registry.analysis.reference import values_of
from registry.analysis.verdict import judge
from registry.rewrites.dequantized import dequantized
from shims import ClassId, Contract, DType, GraphBuilder, GraphError, LaneShim, Native, Refuse, load_graph, ops, plan
from shims.planner.passes.folding import fold_constants
from shims.planner.prepare.canonical import Passes
from shims.runtime.link import HostLink
from tests.onnx.models import one_node, peer
from tests.support.graphs import Linked, Scripted, decided, graph_of, mnemonics, normal

RANDOM = np.random.default_rng(0)
SCALES = {"tensor": ((), 0), "channel": ((7,), 0), "block": ((2, 3, 4), 3)}


def factors(scale_by):
    shape, block = SCALES[scale_by]
    scale, zero = 2.0 ** RANDOM.integers(-6, -1, shape), RANDOM.integers(-8, 8, shape)
    return np.asarray(scale, np.float32), np.asarray(zero, np.int8), block


@pytest.mark.parametrize("scale_by", SCALES)
def test_they_are_onnxruntimes(scale_by):
    x, (scale, zero, block) = np.round(normal(2, 7, 4) * 256) / 64, factors(scale_by)
    (codes,) = peer(*one_node("QuantizeLinear", [x, scale, zero], opset=21, block_size=block))
    (back,) = peer(*one_node("DequantizeLinear", [codes, scale, zero], opset=21, block_size=block))
    ours = ix.quantize(ix.constant(x), ix.constant(scale), ix.constant(zero), DType.I8, 1, block)
    found = values_of([ours, ix.dequantize(ours, ours.scale, ours.zero, 1, block)], {})
    assert np.array_equal(found[0], codes)
    assert np.array_equal(found[1], back)


@pytest.mark.parametrize(("limits", "bits"), [(None, 8), ((-8, 7), 4), ((0, 15), 4), ((-127, 127), 8), ((0, 127), 7)])
def test_codes_saturate_at_their_limits(limits, bits):
    op = ix.quantize(ix.constant(np.float32([-np.inf, 999])), ix.full((), 1, DType.F32), None, DType.I8, limits=limits)
    assert tuple(values_of([op], {})[0]) == op.limits == (limits or (-128, 127))
    assert op.bits == bits


@pytest.mark.parametrize(
    ("shape", "more", "message"),
    [
        ((4,), {}, "do not fit axis 1"),
        ((2, 2, 4), {"block": 3}, "do not fit axis 1"),
        ((7,), {"axis": 3}, "no axis 3"),
        ((), {"low": 0, "high": 200}, "0 to 200 is no range of i8"),
    ],
)
def test_what_does_not_fit_is_refused(shape, more, message):
    x, scale = ix.constant(normal(2, 7, 4)), ix.full(shape, 1, DType.F32)
    with pytest.raises(GraphError, match=message):
        ops.QuantizeLinear(x, scale, None, DType.I8, **{"axis": 1} | more)


@pytest.mark.parametrize("scale_by", SCALES)
def test_moves_of_a_dequantize_are_a_dequantize_of_moved_codes(scale_by):
    scale, zero, block = factors(scale_by)
    codes = ix.constant(RANDOM.integers(-99, 99, (2, 7, 4)), DType.I8)
    op = ix.dequantize(codes, ix.constant(scale), ix.constant(zero), 1, block)
    moved = ix.reshape(ix.transpose(op, (2, 0, 1)), (8, 1, 7))
    assert np.array_equal(*values_of([moved, dequantized(moved)], {}))
    assert (dequantized(ix.reshape(op, (7, 8))) is None) == (scale_by != "tensor")


def layer(b, x):
    scale, codes = ix.full((), 0.05, DType.F32), ix.constant(np.arange(16).reshape(4, 4, 1, 1), DType.I8)
    y = ix.conv(x, ix.dequantize(codes, ix.constant(np.float32([1, 2, 3, 4]) / 64), None, 0), strides=(2, 2))
    return ix.dequantize(ix.quantize(y, scale, None, DType.I8), scale, None)


def test_weights_keep_their_codes_and_transposes_cancel_until_a_chip_is_known():
    graph = graph_of(lambda b, x: layer(b, layer(b, x)), x=normal(1, 4, 8, 8))
    names = [op.mnemonic for op in fold_constants(Passes(None, [])(graph)).ops]
    assert names.count("dequantize_linear") == 3
    assert names[names.index("conv") + 1 :][:3] == ["quantize_linear", "dequantize_linear", "conv"]


@pytest.mark.parametrize(
    "otherwise", [assert_never, lambda cls: Refuse("unknown"), {}.__getitem__], ids=["no answer", "refusal", "KeyError"]
)
def test_an_older_chip_gets_base_ops_and_float_weights(otherwise):
    class Older(Scripted):
        def supports(self, cls):
            return otherwise(cls) if cls is ClassId.AFFINE else Native()

    arrays = {"x": normal(1, 4, 8, 8)}
    graph = graph_of(layer, **arrays)
    older, newer = plan(graph, Older()), plan(graph, Scripted(ClassId))
    assert not any("quantize" in name for name in mnemonics(older))
    assert [name for name in mnemonics(newer) if "quantize" in name] == ["quantize_linear", "dequantize_linear"]
    assert sum(each.outcome == "decomposed" and each.subject == "AFFINE" for each in older.decisions) == 2
    assert np.array_equal(older.run(arrays)["y"], newer.run(arrays)["y"])


def test_kernels_that_say_yes_to_every_class_get_base_ops():
    class Everything(HostLink):
        def lowers(self, cls):
            return True

        def lower(self, op, at):
            assert not isinstance(op, ops.Affine)
            return []

    made = plan(graph_of(layer, x=normal(1, 4, 8, 8)), Linked(Everything()))
    assert [reason for _, reason in decided(made, "AFFINE")] == [
        f"its contract has no fixed_point, so its kernels may not know {name}"
        for name in ("quantize_linear", "dequantize_linear")
    ]


def test_they_are_saved_with_their_limits(tmp_path):
    graph = graph_of(lambda b, x: ix.quantize(x, ix.constant(normal(2)), None, DType.U8, 0, 0, (0, 15)), x=normal(2))
    graph.save(tmp_path / "graph")
    assert load_graph(tmp_path / "graph").outputs["y"].limits == (0, 15)


@pytest.mark.parametrize(
    ("codes", "within"),
    [([5, 6, 127], True), ([6, 6, 127], True), ([7, 6, 127], False), ([5, 7, 127], False), ([5, 6, 126], False)],
)
def test_a_code_may_be_one_off_at_a_tie_and_nowhere_else(codes, within):
    operands = np.float32([1.25, 1.6, 100.25]), np.array(0.5, np.float32), np.array(3, np.int8)
    b = GraphBuilder()
    op = ops.QuantizeLinear(b.input("x", (3,)), b.input("scale", ()), b.input("zero", (), "i8"), DType.I8)
    verdict = judge(op, operands, [np.int8(codes)], 1, Contract(name="F32"))
    assert verdict.within is within and verdict.bound <= 1


@pytest.mark.parametrize(("code", "within"), [(6, True), (8, False)])
def test_a_quantize_that_became_a_chain_is_still_bounded(code, within):
    x = np.float32([[1.6]])
    graph = graph_of(lambda b, x: ops.Cast(ops.Round(x * 2) + 3, DType.I8), x=x)
    made = plan(graph, LaneShim()).graph
    (chain,) = made.ops
    operands = values_of(chain.operands, dict.fromkeys(made.inputs, x))
    verdict = judge(chain, operands, [np.int8([[code]])], 1, Contract(name="F32"))
    assert verdict.within is within and verdict.bound == 1
