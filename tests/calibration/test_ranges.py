"""`Calibration` and its file."""

import json

import numpy as np
import pytest

from shims import Calibration, GraphBuilder, ShimsError
from shims.planner.prepare import calibrated_form

VALUES = {
    "x:input": {"low": -1, "high": 1},
    "fc:linear": {"low": -2, "high": 3.5, "seen": (-2.5, 9), "weights": (8, 4)},
}


def network(width=8, scope="fc"):
    b = GraphBuilder()
    with b.scope(scope):
        y = b.linear(b.input("x", (2, 4)), b.constant(np.ones((width, 4))))
    return calibrated_form(b.build({"y": b.transpose(y, (1, 0))}))


@pytest.fixture
def calibration():
    return Calibration(values=VALUES, method="mse", samples=3)


@pytest.fixture
def file(calibration, tmp_path):
    calibration.save(tmp_path / "c.json")
    return tmp_path / "c.json"


def test_the_file_is_versioned_json_with_a_line_for_each_value(calibration, file):
    assert Calibration.load(file) == calibration
    assert json.loads(file.read_text())["version"] == 1
    assert '    "x:input": {"low": -1.0, "high": 1.0},' in file.read_text().splitlines()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_edit_made_on_windows_is_read(file, encoding):
    edited = file.read_text().replace('"high": 1.0', '"high": 2, "bits": 16').replace("\n", "\r\n")
    file.write_bytes(edited.encode(encoding))
    entry = Calibration.load(file).values["x:input"]
    assert (entry.high, entry.bits) == (2, 16)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "of version 2; we read version 1"),
        ('"version": 1,', "", "not a calibration"),
        ("\n}", "", "not valid JSON"),
        ('"high": 1.0', '"high": NaN', "x:input: high: .*finite"),
        ('"high": 1.0', '"high": true', "x:input: high: .*number"),
        ('"low": -1.0', '"low": 0.5', "x:input: low: .*less than or equal to 0"),
        ('"low": -1.0, "high": 1.0', '"low": 0, "high": 0', "x:input: low and high must be at least"),
        ('"high": 1.0', '"high": 1.0, "bits": 32', "x:input: bits: .*16"),
        ('"high": 1.0', '"high": 1.0, "bit": 16', "x:input: bit: unknown field. Valid: low, high, bits"),
        ('"high": 1.0', '"high": 1.0, "high": 2', "'high' is set twice"),
    ],
)
def test_a_bad_edit_is_named(file, old, new, message):
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ShimsError, match=f"c.json: .*{message}"):
        Calibration.load(file)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ShimsError, match=r"none\.json: No such file"):
        Calibration.load(tmp_path / "none.json")


def test_a_move_shares_its_operands_entry(calibration):
    graph = network()
    assert calibration.of(graph)[graph.outputs["y"]] is calibration.values["fc:linear"]


def test_another_graph_is_refused_with_the_values_that_differ(calibration):
    with pytest.raises(ShimsError, match=r"another graph.*no range for 'head:linear'.*graph has no 'fc:linear'"):
        calibration.of(network(scope="head"))
    with pytest.raises(ShimsError, match=r"another graph.*another shape at 'fc:linear'"):
        calibration.of(network(width=16))


def test_overrides_make_a_copy(calibration):
    changed = calibration.widened("fc:*").on_fallback("x:input")
    wide = changed.values["fc:linear"]
    assert (wide.bits, wide.low, wide.high, wide.fallback) == (16, -5, 18, False)
    assert changed.values["x:input"].fallback
    assert str(changed) == "2 values, by mse over 3 samples; 1 with their own bits; 1 on the fallback"
    assert str(calibration) == "2 values, by mse over 3 samples"
    with pytest.raises(ShimsError, match="no value is named 'fc'"):
        calibration.widened("fc")
    with pytest.raises(ShimsError, match="fc:linear: bits"):
        calibration.widened("fc:linear", bits=64)
