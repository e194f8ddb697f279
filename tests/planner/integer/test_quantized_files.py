"""Models that bring their own scales, in files that onnxruntime's quantizer made."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_static

import shims.onnx
from registry import idioms as ix
from shims import (
    ClassId,
    CubeKnobs,
    CubeShim,
    DType,
    GraphBuilder,
    IntegerShim,
    LaneShim,
    PlanError,
    ReferenceShim,
    check,
    ops,
    plan,
)
from tests.onnx.models import normal, parsed
from tests.onnx.quantizing import INPUTS, SETTINGS, Samples, quantized
from tests.support.integer import PaperNpu, in_floats, min_max, sqnr

MATMULS = {ClassId.PRODUCT, ClassId.CONVOLUTION, ClassId.PRODUCT_CHAIN, ClassId.PRODUCT_EPILOGUE}


@pytest.fixture(scope="module")
def qdq(tmp_path_factory):
    return shims.onnx.load(quantized(tmp_path_factory.mktemp("qdq"), "qdq u8 by channel"))


def outcomes(made):
    return {each.outcome for each in made.decisions}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_file_runs_on_the_integer_npu_as_on_onnxruntime(tmp_path, setting):
    path = quantized(tmp_path, setting)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (wanted,) = onnxruntime.InferenceSession(path, options).run(["logits"], INPUTS)
    made = plan(shims.onnx.load(path), PaperNpu())
    step = np.ptp(wanted) / (2**14 if "16" in setting else 2**7)
    assert np.abs(made.run(INPUTS)["logits"] - wanted).max() <= 2 * step
    assert made.crossings.count == 3  # the input, and two outputs
    assert outcomes(made).isdisjoint(["quantized", "requantized", "refused"])


def test_a_calibration_leaves_the_files_own_scales_alone(qdq):
    made = plan(qdq, PaperNpu(), calibration=min_max(qdq, INPUTS))
    assert outcomes(made).isdisjoint(["quantized", "requantized"])
    np.testing.assert_array_equal(made.run(INPUTS)["y"], plan(qdq, PaperNpu()).run(INPUTS)["y"])


def test_the_lane_takes_the_integer_ops_unless_they_are_held(qdq):
    lowered, held = plan(qdq, LaneShim()), plan(qdq, LaneShim(), held=["integer_ops"])
    assert MATMULS.isdisjoint(op.cls for op in lowered.graph.ops) and lowered.memory.weights < 0.6 * held.memory.weights
    assert ClassId.SOFTMAX in [op.cls for op in lowered.graph.ops]
    assert "exact 32-bit sums" in lowered.summary() and "exact 32-bit sums" not in held.summary()
    assert not any(op.cls.added for op in held.graph.ops) and "held" in outcomes(held)


def test_check_passes_on_the_kernels_of_the_integer_npu():
    graph, inputs = partly_quantized(ops.Tanh)
    report = check(graph, IntegerShim(), inputs=inputs, calibration=min_max(graph, inputs))
    assert report.ok and not any(each.emulated for each in report.plans[0].launches)


def test_a_chip_that_quantizes_again_says_so(qdq):
    twice = plan(qdq, CubeShim(CubeKnobs(products="int8")), ReferenceShim(), pin={ClassId.PRODUCT: "chip"})
    sources = {each.source for each in twice.decisions if each.outcome == "requantized"}
    assert {"pointwise", "hidden"} <= sources and "requantized i8/row" in twice.summary()
    assert "requantized" not in outcomes(plan(qdq, CubeShim(), ReferenceShim(), pin={ClassId.PRODUCT: "chip"}))


def partly_quantized(after):
    b, random = GraphBuilder(), np.random.default_rng(0)
    scale, zero = b.constant(np.float32(0.02)), b.constant(np.int8(3))
    x = ix.dequantize(ix.quantize(b.input("x", (4, 32)), scale, zero, zero.type.dtype), scale, zero)
    codes = b.constant(random.integers(-127, 128, (8, 32), np.int8))
    y = b.linear(x, ix.dequantize(codes, b.constant(random.uniform(0.001, 0.002, 8)), None, 0), b.constant(np.ones(8)))
    return b.build({"y": after(y)}), {"x": random.standard_normal((4, 32), np.float32)}


def test_sums_that_the_file_does_not_quantize_are_dequantized_exactly():
    graph, inputs = partly_quantized(lambda y: y)
    made = plan(graph, PaperNpu())
    assert sqnr(made.run(inputs)["y"], in_floats(graph, inputs)["y"]) > 90
    assert [op.mnemonic for op in made.graph.ops if not op.place.fallback] == ["transfer", "quantized_linear"]


def test_weights_that_are_wider_than_the_chip_asks_for_are_kept_on_record():
    made = plan(partly_quantized(lambda y: y)[0], PaperNpu(weight_bits=4))
    assert "refused    i4/static-channel" in made.summary()


class PaperLane(LaneShim):
    link = None


def rounded(b, x, scale, zero):
    scale, zero = b.constant(np.float32(scale)), b.constant(zero)
    return ix.dequantize(ix.quantize(x, scale, zero, zero.type.dtype), scale, zero)


BYTE, WORD = np.int8(0), np.int16(0)
OUTLIER = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
OUTLIER[0, 0, 0] = 1e5
LEFT_IN_FLOATS = {
    "a factor": lambda b, x: b.constant(OUTLIER) * rounded(b, x, 0.03, BYTE),
    "a matrix": lambda b, x: b.matmul(b.constant(OUTLIER), rounded(b, x, 0.03, BYTE)),
    "a step in 16 bits": lambda b, x: ops.Floor(rounded(b, x, 0.003, WORD)),
    "a clip between codes": lambda b, x: ix.clamp(rounded(b, x, 0.5, BYTE), -0.2, 0.2) + rounded(b, x, 0.03, BYTE),
}


@pytest.mark.parametrize("name", LEFT_IN_FLOATS)
def test_a_chip_with_floats_stays_within_a_code_of_the_file(name):
    b = GraphBuilder()
    graph = b.build({"y": rounded(b, LEFT_IN_FLOATS[name](b, b.input("x", (2, 8, 8))), 0.03, BYTE)})
    inputs = {"x": np.random.default_rng(1).standard_normal((2, 8, 8), np.float32)}
    np.testing.assert_allclose(plan(graph, PaperLane()).run(inputs)["y"], in_floats(graph, inputs)["y"], atol=0.031)


def test_a_calibration_gives_the_scales_that_the_file_lacks():
    graph, inputs = partly_quantized(ops.Tanh)
    with pytest.raises(PlanError, match=r"(?s)stayed in floats.*no static scales.*shims calibrate"):
        plan(graph, PaperNpu())
    made = plan(graph, PaperNpu(), calibration=min_max(graph, inputs))
    assert sqnr(made.run(inputs)["y"], in_floats(graph, inputs)["y"]) > 38
    assert len([each for each in made.decisions if each.outcome == "quantized"]) == 2


def test_the_steps_inside_a_resize_and_a_batch_norm_need_no_calibration(tmp_path):
    text = """net (float[2, 3, 12, 12] x) => (float[2, 4, 24, 24] y) {
        convolved = Conv (x, w)
        resized = Resize <mode = "linear"> (convolved, , scales)
        y = BatchNormalization (resized, gain, bias, bias, gain)
    }"""
    arrays = {"w": normal(4, 3, 1, 1), "gain": np.abs(normal(4)) + 1, "bias": normal(4)}
    onnx.save(parsed(text, 21, scales=np.float32([1, 1, 2, 2]), **arrays), tmp_path / "float.onnx")
    quantize_static(tmp_path / "float.onnx", tmp_path / "qdq.onnx", Samples(INPUTS))
    graph = shims.onnx.load(tmp_path / "qdq.onnx")
    made = plan(graph, PaperNpu())
    got, wanted = made.run(INPUTS)["y"], in_floats(graph, INPUTS)["y"]
    codes = np.abs(got - wanted) / np.diff(np.unique(wanted)).min()
    assert codes.max() < 2.5 and np.mean(codes > 0.5) < 0.15  # an interpolation in sixteenths meets many ties
    assert made.crossings.count == 2
    assert {each.reason for each in made.decisions if each.outcome == "quantized"} == {"by its worst case"}


def test_an_infinite_scale_is_named_before_it_makes_nan():
    b = GraphBuilder()
    with b.scope("masked"):
        scale = b.constant(np.float32(np.inf))
        codes = ops.QuantizeLinear(b.input("x", (1, 4)), scale, None, DType.I8)
        y = ops.DequantizeLinear(codes, scale, None, DType.F32)
    with pytest.raises(PlanError, match="masked: the model's own scale is inf"):
        plan(b.build({"y": y}), PaperNpu())
