"""The pytest plug-in, in someone else's project."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]

THEIRS = """
import pytest

from tests.tools.conform.planted import AddsEpsOutsideTheRoot


@pytest.mark.conform("reference", max_cases=1, mypy=False)
def test_by_name(conformance):
    assert conformance.ok and conformance.seed == 7


@pytest.mark.conform(AddsEpsOutsideTheRoot(), parts=["softmax", "rms_norm"])
def test_faulty(conformance):
    assert conformance.ok, str(conformance)


@pytest.mark.conform("lane", knobs={"activations": "int9"}, parts="move")
def test_bad_knob(conformance): ...


def test_unmarked(conformance): ...
"""

UNRELATED = """
import sys


def test_nothing_is_loaded():
    assert "pytest_shims" in sys.modules
    assert not {"shims", "numpy", "pydantic", "numba"} & sys.modules.keys()
"""


def pytest_in(folder, source, *options):
    (folder / "test_theirs.py").write_text(source)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "shims", "-rA", "--strict-markers", *options]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def test_each_part_is_a_test(tmp_path):
    out = pytest_in(tmp_path, THEIRS, "--conform-seed", "7").stdout
    for part in "coverage", "product", "rules":
        assert f"PASSED test_theirs.py::test_by_name[{part}]" in out
    assert "PASSED test_theirs.py::test_faulty[softmax]" in out
    assert "FAILED test_theirs.py::test_faulty[rms_norm]" in out and "saved as " in out
    assert "the knob activations cannot be 'int9'" in out
    assert "this test needs the marker" in out


def test_it_loads_nothing_in_a_project_that_does_not_use_it(tmp_path):
    done = pytest_in(tmp_path, UNRELATED)
    assert done.returncode == 0, done.stdout + done.stderr
