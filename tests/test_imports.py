"""What `import shims` does, each time in a new interpreter."""

import subprocess
import sys

import pytest


def python(code, folder):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_planning_and_running_on_paper_load_nothing_heavy(tmp_path):
    code = """
import sys
from shims import *
b = GraphBuilder()
plan(b.build({"y": -b.input("x", ())}), ReferenceShim()).run({"x": 1})
print(sorted({"torch", "onnx", "numba", "llvmlite", "transformers"} & sys.modules.keys()))
"""
    result = python(code, tmp_path)
    assert result.stdout == "[]\n", result.stderr


@pytest.mark.parametrize("name", ["registry", "numerics"])
@pytest.mark.parametrize("file", ["{}.py", "{}/__init__.py"])
@pytest.mark.parametrize("code", ["import shims", "import {}, shims"])
def test_a_users_module_of_the_same_name_is_explained(tmp_path, name, file, code):
    theirs = tmp_path / file.format(name)
    theirs.parent.mkdir(exist_ok=True)
    theirs.touch()
    message = python(code.format(name), tmp_path).stderr.splitlines()[-1]
    assert message.startswith(f"ImportError: chip-shims needs its own package {name!r}")
    assert f"{theirs} shadows it" in message


def test_a_folder_of_data_by_that_name_does_no_harm(tmp_path):
    (tmp_path / "registry").mkdir()
    assert python("import shims", tmp_path).stderr == ""


@pytest.mark.parametrize("extra", ["onnx", "torch", "lm-eval"])
def test_a_missing_extra_is_installed_from_a_clone(tmp_path, extra):
    theirs, ours = ("lm_eval", "harness") if extra == "lm-eval" else (extra, extra)
    error = python(f"import sys; sys.modules['{theirs}'] = None; import shims.{ours}", tmp_path).stderr
    assert error.endswith(f'In your clone of chip-shims, run: pip install ".[{extra}]"\n')
