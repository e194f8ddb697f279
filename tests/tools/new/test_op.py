"""`shims new NAME --op`: a package that builds into a wheel, whose ops are found by entry point."""

import runpy
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hatchling.builders.wheel import WheelBuilder

from shims import CustomOp, ShimsError, find_op, new
from shims.cli import main
from shims.custom.catalog import every_op
from shims.tools.new.names import LONGEST
from tests.support.custom import forgetting


@pytest.fixture(autouse=True)
def no_op_is_left(tmp_path):
    with forgetting(tmp_path):
        yield


def install(folder):
    """A wheel of pure Python is installed by unpacking it."""
    (wheel,) = WheelBuilder(str(folder)).build(versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := folder.with_name(f"site of {folder.name}"))
    sys.path.append(str(site))


def test_its_wheel_is_found_and_its_own_tests_pass(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(["new", "My-Ops", "--op"])
    advice = capsys.readouterr().out.splitlines()[-1].split()
    install(tmp_path / "My-Ops")
    with pytest.raises(ShimsError, match=r"unknown custom op 'my_op::soft_cap'.* my_ops::\.\.\."):
        find_op("my_op::soft_cap")
    assert "my_ops" not in sys.modules
    with pytest.raises(SystemExit, match="0"):
        main(advice[1:])
    assert "site of" in find_op("my_ops::soft_cap").origin

    tests = [test for name, test in runpy.run_path("My-Ops/tests/test_ops.py").items() if name.startswith("test_")]
    assert [test() for test in tests] == [None] * 3
    with pytest.raises(ShimsError, match="it is a namespace of ops"):
        new("my_ops", tmp_path, op=True)


def test_a_broken_or_rival_package_harms_no_other(tmp_path):
    for name in "sound", "broken", "rival":
        folder = new(name, tmp_path, op=True).folder
        if name == "broken":
            (folder / name / "__init__.py").write_text("import its_driver\n")
        install(folder)
    CustomOp("rival::soft_cap(Tensor x) -> Tensor")
    with pytest.raises(ShimsError, match=r"the plug-in broken = broken is broken: ModuleNotFoundError"):
        find_op("broken::soft_cap")
    with pytest.raises(ShimsError, match=r"rival::soft_cap is defined twice: at .*test_op\.py.*site of rival"):
        find_op("rival::other")
    with pytest.raises(ShimsError, match="is broken"):
        every_op()
    assert find_op("sound::soft_cap").run(np.float32([1e9])) == 30


@pytest.mark.parametrize("name", ["a", "Z-" + "z" * (LONGEST - 2)])
def test_it_is_formatted_and_clean_whatever_its_name(tmp_path, name):
    folder = new(name, tmp_path, op=True).folder
    for words in ["check"], ["format", "--check"]:
        done = subprocess.run([sys.executable, "-m", "ruff", *words], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(("name", "message"), [("a b", "cannot name a package of ops"), ("aten", "such as aten-ops")])
def test_a_name_that_will_not_do(tmp_path, name, message):
    with pytest.raises(ShimsError, match=message):
        new(name, tmp_path, op=True)
    assert not any(tmp_path.iterdir())
