"""Record a release: `python -m tests.release.record VERSION` writes data/VERSION with the code that it imports.

Run it once, on the commit that is released. What it has written is never edited.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
from shims_simulator import SimulatorShim
from shims_simulator.build import executable
from shims_simulator.connection import Connection

import shims
from shims import ops
from shims.planner.chip import Chip
from shims.tools.conform import casefile
from shims.tools.conform.suite import Suite
from tests.release import project, surface

KNOBS = {
    "lane": shims.Knobs(activations="int8_act", cache_precision="f32", threads=2, tile_rows=4, held=("add_norm",)),
    "cuda": shims.CudaKnobs(activations="dequant", chip="h100", fuse_quant=False),
    "cube": shims.CubeKnobs(products="int8", threads=2),
}


def record(release):
    release.mkdir()
    for name, part in surface.PARTS.items():
        write(release / "surface" / f"{name}.txt", surface.written(part()))
    (release / "packages").mkdir()
    shims.new("released_chip", release / "packages")
    shims.new("released_ops", release / "packages", op=True)
    for file in (project.ROOT / "examples/simulator/shims_simulator").glob("*.py"):
        write(release / "packages/shims_simulator" / file.name, file.read_text("utf-8"))
    for name in "structured.yaml", "extremes.py":
        write(release / "ops" / name, (project.ROOT / "examples/custom_ops" / name).read_text("utf-8"))
    with tempfile.TemporaryDirectory() as folder, project.entered(Path(folder), release / "packages"):
        for step in cache, reports, knobs, cases, case_names, wire:
            step(release)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def cache(release):
    project.report(project.WARM)
    shutil.copytree("cache", release / "cache")


def reports(release):
    for name, command in project.REPORTS.items():
        report = project.report(command)
        if name in project.BASELINES:
            write(release / "baselines" / f"{name}.json", Path(f"{name}.json").read_text("utf-8"))
        write(release / "reports" / f"{name}.json", json.dumps(report).replace(f"{Path.cwd()}/", "") + "\n")
    shutil.copy("trace.json", release / "reports")


def knobs(release):
    """As `shims tune` writes them, had it chosen these."""
    tuned = shims.TuneReport.model_validate_json((release / "reports/tune.json").read_text("utf-8"))
    (release / "knobs").mkdir()
    for chip, chosen in KNOBS.items():
        best = tuned.best.model_copy(update={"knobs": chosen.model_dump(mode="json", exclude_none=True)})
        for suffix in "toml", "json":
            tuned.model_copy(update={"chip": chip, "best": best}).write(release / "knobs" / f"{chip}.{suffix}")


def cases(release):
    """The smallest generated case with each op, each kind of field and each weight format.

    Those that the chip of `shims new` can plan are listed beside them.
    """
    import_module("released_ops")
    shims.load_ops(release / "ops/structured.yaml")
    suite = Suite(Chip(shims.ReferenceShim()), 0, None)
    smallest, planned = {}, []
    for case in sorted((case for cls in shims.ClassId for case in suite.cases(cls)), key=lambda case: case.elements):
        if case.elements >= 4:
            for feature in features(case.graph):
                smallest.setdefault(feature, case)
    with zipfile.ZipFile(release / "cases.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number, case in enumerate(dict.fromkeys(smallest.values())):
            path, outputs = Path(f"{case.part}-{number}.npz"), case.graph.outputs
            casefile.save(path, case, dict(zip(outputs, case.meaning(list(outputs.values())), strict=True)))
            archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)
            with suppress(shims.PlanError):
                shims.plan(case.graph, import_module("released_chip").Chip())
                planned.append(f"{path}\n")
    write(release / "cases-that-plan.txt", "".join(planned))


def case_names(release):
    write(release / "case-names.json", json.dumps(sampled_names(), indent=0) + "\n")


def sampled_names():
    """A baseline knows a generated case by its name."""
    suite = Suite(Chip(shims.ReferenceShim()), 0, 8)
    parts = "elementwise", "reduce", "product", "attention", "rms_norm", "convolution", "rules"
    return {
        part: [case.name for case in suite.cases(part if part == "rules" else shims.ClassId(part))] for part in parts
    }


def features(graph):
    if graph.rows:
        yield "rows", graph.ops[-1].cls
    for node in graph.nodes:
        yield node.mnemonic
        for name, held in node.fields():
            match held:
                case shims.Tensor():
                    yield held.format
                case shims.QuantFormat():
                    yield held
                case ops.Window():
                    yield node.mnemonic, "window", any(held.pads), max(held.strides) > 1
                case str() if name == "kind":
                    yield node.mnemonic, held


def wire(release):
    """All that is said to the simulator to run one command of each opcode, and all that it answers."""
    b = shims.GraphBuilder()
    x, index = b.input("x", (shims.Rows(1, 3), 4)), b.input("index", (shims.Rows(1, 3),), "i32")
    table, less = b.constant(np.arange(16.0).reshape(4, 4)), ops.Less(x, x * x)
    unary = ops.Neg, ops.Abs, ops.Exp, ops.Log, ops.Sqrt, ops.Tanh, ops.Sigmoid, ops.Erf, ops.Sin, ops.Cos
    values = [
        *(op(x) for op in (*unary, ops.Floor, ops.Round)),
        *(op(x, x * x) for op in (ops.Add, ops.Sub, ops.Div, ops.Maximum, ops.Minimum, ops.Equal)),
        *(op(less, ops.Not(less)) for op in (ops.And, ops.Or)),
        *(b.reduce(x, kind) for kind in ("sum", "mean", "max", "min")),
        *(b.cast(x, dtype) for dtype in ("i8", "u8", "i16", "i64")),
        *(b.where(less, x, -x), b.linear(x, table), b.gather(table, index), b.scatter(table, index, x)),
    ]
    requests, exchange = [], Connection._exchange

    def tapped(connection, message):
        requests.extend(message)
        return exchange(connection, message)

    plan = shims.plan(b.build({str(number): value for number, value in enumerate(values)}), SimulatorShim())
    with mock.patch.object(Connection, "_exchange", tapped):
        plan.run({"x": np.arange(1, 9).reshape(2, 4) / 4, "index": [3, 1]})
    (release / "wire").mkdir()
    (release / "wire/requests.bin").write_bytes(said := b"".join(requests))
    with executable() as simulator:
        replies = subprocess.run([simulator, str(1 << 20)], input=said, capture_output=True, check=True).stdout
    (release / "wire/replies.bin").write_bytes(replies)


if __name__ == "__main__":
    (version,) = sys.argv[1:]
    record(project.DATA / version)
