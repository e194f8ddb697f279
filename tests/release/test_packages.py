"""Code that was written for a release still works: what `shims new` wrote, and the example simulator's driver."""

import json
import re
import shutil
from importlib import import_module

import numpy as np

import shims
from shims.tools.conform.casefile import load as load_case
from tests.release import project


def own_tests(package, selection):
    done = project.python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", selection, cwd=package)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_chip_passes_its_own_tests(release):
    """Not coverage, which by design fails until the chip answers for each new class."""
    assert "3 passed" in own_tests(release / "packages/released_chip", "kernel or softmax or elementwise_chain")


def test_the_package_of_ops_passes_its_own_tests(release):
    assert "2 passed" in own_tests(release / "packages/released_ops", "not torch")


def test_the_chip_runs_a_model(folder):
    model, chip = shims.load("model"), import_module("released_chip").Chip()
    report = shims.check(model, chip, tokens=4)
    assert report.ok, str(report)
    assert any(launch.kernels for plan in report.plans for launch in plan.launches)
    logits, expected = (model.decoder(each).feed([1, 2, 3]) for each in (chip, shims.ReferenceShim()))
    np.testing.assert_allclose(logits, expected, atol=1e-5)


WRAPPED_RULE = """
from shims import ChipRule, Op, Rewrite, TensorGraph

def wrapped(inner: ChipRule) -> ChipRule:
    def propose(op: Op, g: TensorGraph) -> Rewrite:
        return inner.propose(op, g)

    return ChipRule(inner.name, inner.builds, propose)
"""


def test_both_packages_pass_mypy(release, tmp_path):
    """A class that is newer than the release must fail the chip's `supports`. Nothing else may fail."""
    packages = release / "packages"
    files = [packages / name / part for name in ("released_chip", "released_ops") for part in (name, "tests")]
    files.append(tmp_path / "wrapped.py")
    files[-1].write_text(WRAPPED_RULE)
    settings = tmp_path / "mypy.ini"
    settings.write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\n"
        "[mypy-numba.*,llvmlite.*,torch.*,transformers.*,huggingface_hub.*]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    options = "--config-file", settings, "--cache-dir", project.ROOT / ".mypy_cache/release", "--no-error-summary"
    done = project.python("-m", "mypy", *options, *files, cwd=project.ROOT)
    errors = [line for line in done.stdout.splitlines() if ": error: " in line]
    assert done.returncode == bool(errors), done.stdout + done.stderr
    assert [line for line in errors if not re.search(r'"assert_never" has .* "Literal\[ClassId\.', line)] == []


def test_the_chip_is_given_no_newer_op_for_an_old_graph(release, cases):
    """It refuses every op that it does not know by name, so no decomposition or rewrite may bring one in."""
    chip, b = import_module("released_chip").Chip(), shims.GraphBuilder()
    names = (release / "cases-that-plan.txt").read_text("utf-8").split()
    graphs = [load_case(path).graph for path in cases if path.name in names]
    assert len(graphs) == len(names) > 0
    for graph in [*graphs, b.build({"y": 1 - shims.ops.Erf(b.input("x", (4,)))})]:
        shims.plan(graph, chip)


def test_the_simulators_driver_conforms_on_elementwise_ops(release, tmp_path):
    """It accepts the whole class, and has an opcode only for the ops of its day. So it must be given no other."""
    driver = shutil.copytree(release / "packages/shims_simulator", tmp_path / "shims_simulator")
    shutil.copytree(project.ROOT / "examples/simulator/shims_simulator/c", driver / "c")
    command = "conform shims_simulator:SimulatorShim --class elementwise --max-cases 300 --json"
    done = project.python("-m", "shims", *command.split(), cwd=tmp_path)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert report["failures"] == []
    assert report["classes"]["elementwise"]["kernel"] > 200
