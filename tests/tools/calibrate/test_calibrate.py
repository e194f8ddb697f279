"""`calibrate`, against onnxruntime's calibrators."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnxruntime.quantization.calibrate import CalibrationDataReader, CalibrationMethod, create_calibrator

import shims.onnx
from shims import GraphBuilder, ShimsError, calibrate, ops
from tests.onnx.models import normal, parsed

MODEL = parsed(
    "g (float[1024, 16] x) => (float[1024, 16] y) { hidden = MatMul(x, w) relu = Relu(hidden) y = MatMul(relu, v) }",
    w=normal(16, 16),
    v=normal(16, 16).T.copy(),
)
NAMES = {"x": "x:input", "hidden": "hidden:linear", "relu": "relu:relu", "y": "y:linear"}


def drawn(count):
    random = np.random.default_rng(0)
    return ({"x": random.standard_normal((1024, 16), np.float32)} for _ in range(count))


class Reader(CalibrationDataReader):
    def __init__(self, count):
        self.samples = drawn(count)

    def get_next(self):
        return next(self.samples, None)


@pytest.fixture(scope="module")
def graph():
    return shims.onnx.load(MODEL)


@pytest.mark.parametrize(
    ("theirs", "options", "ours", "tolerance"),
    [
        (CalibrationMethod.MinMax, {}, {}, 1e-5),
        (
            CalibrationMethod.Percentile,
            {"symmetric": False, "percentile": 99.0},
            {"method": "percentile", "percentile": 99},
            0.015,
        ),
    ],
)
def test_the_ranges_are_onnxruntimes(graph, tmp_path, theirs, options, ours, tolerance):
    onnx.save(MODEL, tmp_path / "m.onnx")
    peer = create_calibrator(tmp_path / "m.onnx", None, tmp_path / "all.onnx", theirs, extra_options=options)
    peer.collect_data(Reader(20))
    wanted, calibration = peer.compute_data(), calibrate(graph, drawn(20), **ours)
    assert (list(calibration.values), calibration.samples) == (list(NAMES.values()), 20)
    for their_name, name in NAMES.items():
        entry, (low, high) = calibration.values[name], np.ravel(wanted[their_name].range_value)
        np.testing.assert_allclose([entry.low, entry.high], [low, high], rtol=0, atol=tolerance * high)


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_ten_times_the_samples_take_the_same_memory(graph, method):
    def peak(count):
        tracemalloc.start()
        try:
            calibrate(graph, drawn(count), method)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    calibrate(graph, drawn(1), method)
    assert peak(50) < peak(5) + 65_536  # the bytes of one sample


def test_a_limit_reads_no_further(graph):
    samples = drawn(5)
    assert calibrate(graph, samples, limit=2).samples == 2
    assert len(list(samples)) == 3


@pytest.mark.parametrize("fill", [-1e4, -np.inf, np.finfo(np.float32).min])
def test_a_mask_stays_out_of_the_range_of_the_scores(fill):
    b = GraphBuilder()
    graph = b.build({"y": b.softmax(b.input("scores", (1, 4)) + b.input("mask", (1, 4)))})
    values = calibrate(graph, [{"scores": [[-2, 1, 3, 9]], "mask": [[0, 0, 0, fill]]}]).values
    assert (values["add"].low, values["add"].high, values["add"].masked) == (-2, 3, True)
    assert not values["softmax"].masked


def test_an_embedding_has_the_range_of_its_whole_table():
    b = GraphBuilder()
    graph = b.build({"y": b.gather(b.constant([[1.0, 2], [-7, 9]]), b.input("id", (1,), "i32"))})
    entry = calibrate(graph, [{"id": [0]}], "mse").values["gather"]
    assert (entry.low, entry.high) == (-7, 9)


def test_a_dead_value_gets_a_usable_range(graph):
    calibration = calibrate(graph, [np.zeros((1024, 16))], "mse")
    assert {(each.low, each.high, each.seen) for each in calibration.values.values()} == {(-1, 1, (0, 0))}
    assert str(calibration).endswith("4 always zero")


def test_a_nan_that_the_model_makes_is_named():
    b = GraphBuilder()
    graph = b.build({"y": ops.Sqrt(b.input("x", (1, 4))) * 2})
    with pytest.raises(ShimsError, match="sample 1: in float, output 'y' holds NaN, which first appears in sqrt"):
        calibrate(graph, [np.ones((1, 4)), -np.ones((1, 4))])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "min-max"}, "unknown method 'min-max'. Did you mean 'minmax'"),
        ({"percentile": 99}, "percentile is a setting of the method 'percentile', not of 'minmax'"),
        ({"method": "percentile", "percentile": 0.999}, "from 50 to 100"),
        ({"method": "mse", "bits": 32}, "from 2 to 16"),
        ({"limit": 0}, "at least 1"),
        ({"context": 8}, "context cannot be set"),
    ],
)
def test_bad_settings_are_refused(graph, options, message):
    with pytest.raises(ShimsError, match=message):
        calibrate(graph, drawn(1), **options)
