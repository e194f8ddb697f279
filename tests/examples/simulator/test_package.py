"""The example as a package: its wheel, its imports, and the building of its C."""

import ast
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import shims_simulator
from shims_simulator import SimulatorDevice, SimulatorKnobs, SimulatorShim, build, wire

import shims
from shims import Region, ShimsError, plan
from tests.support.graphs import graph_of, normal

PACKAGE = Path(shims_simulator.__file__).parent
GRAPH = """
from shims import GraphBuilder

def graph():
    b = GraphBuilder()
    return b.build({"y": -b.input("x", (2,))})
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHIMS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "simulator"


def start_and_use():
    device = SimulatorDevice(SimulatorKnobs())
    device.allocate(Region("any", 8))
    device.close()


def test_it_imports_only_public_names():
    for path in PACKAGE.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "shims":
                assert {alias.name for alias in node.names} <= set(shims.__all__), path
            elif isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                assert not {name.split(".")[0] for name in modules} & {"shims", "registry", "numerics"}, path


def test_both_ends_number_things_alike():
    header = re.sub(r"/\*.*?\*/", "", (build.SOURCES / "wire.h").read_text(), flags=re.DOTALL)
    enums = [re.findall(r"[A-Z]\w*", body) for body in re.findall(r"enum \{(.*?)\}", header, re.DOTALL)]
    for names in wire.Verb.__members__, wire.Status.__members__, [*wire.Opcode.__members__, "OPCODES"]:
        assert list(names) in enums
    assert [*(dtype.name for dtype in wire.TYPES), "TYPES"] in enums


def test_its_wheel_registers_the_chip_and_holds_the_c(python, tmp_path, cache):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(command, cwd=PACKAGE.parent, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site" / "shims_simulator" / "py.typed").exists()
    (tmp_path / "mine.py").write_text(GRAPH)
    done = python("-m", "shims", "check", "mine:graph", "--chip", "simulator", path=tmp_path / "site")
    assert done.returncode == 0, done.stderr
    assert "kernel launches: 1 within the contract" in done.stdout


def test_builds_that_race_leave_one_file_and_it_is_reused(cache, monkeypatch):
    monkeypatch.setenv("CC", "cc -Wall -Wextra -Werror")
    with ThreadPoolExecutor(2) as pool:
        for job in [pool.submit(start_and_use) for _ in range(2)]:
            job.result()
    assert len(list(cache.iterdir())) == 1
    monkeypatch.setenv("PATH", "")
    start_and_use()


def test_a_cache_that_cannot_be_written_only_costs_a_build(cache):
    cache.parent.write_text("not a folder")
    start_and_use()
    assert not cache.exists()


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-cc", "'no-such-cc' cannot be run .* Install gcc"), ("false", "could not build")]
)
def test_without_a_compiler_it_plans_and_says_why_it_cannot_run(cache, monkeypatch, compiler, message):
    monkeypatch.setenv("CC", compiler)
    made = plan(graph_of(lambda b, x: -x, x=normal(2)), SimulatorShim())
    with pytest.raises(ShimsError, match=message):
        made.run({"x": normal(2)})
    assert not list(cache.iterdir())
