import json
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel

from shims import (
    ClassId,
    Contract,
    GraphBuilder,
    HostLink,
    Knobs,
    LaneShim,
    PythonLaunch,
    ReferenceShim,
    Rows,
    ShimsError,
    check,
    load,
)
from shims.cli import main
from shims.tools.check import sweep
from shims.tools.check.trial import agreement
from shims.tools.check.unrounded import drift
from tests.models.oracle import logits_of, mean_kl
from tests.support.checkpoints import save_llama
from tests.support.paper import Foreign, Paper

HERE = "tests.tools.test_check"
FAULTY = "layers.1.mlp:linear#3"


class Faults(BaseModel):
    fault: Literal["none", "f16", "crash", "stray"] = "none"
    kernels: bool = True
    declared: bool = True
    size: int = 1


class Board(Paper, HostLink):
    """Products and scatters in NumPy, one of them with a fault; the rest is emulated."""

    def __init__(self, knobs: Faults):
        self.knobs, self.threads = knobs, 1
        self.contract = Contract(name="F32") if knobs.declared else None

    def link(self):
        return self

    def lowers(self, cls):
        return self.knobs.kernels and cls in (ClassId.PRODUCT, ClassId.SCATTER)

    def lower(self, op, at):
        narrowing = op.name == "layers.1.mlp" and op.operands[0].type.capacity[-1] == 96
        fault = self.knobs.fault

        def product(x, weight, out):
            if narrowing and fault == "crash":
                raise OSError("the board is on fire")
            kind = np.float16 if narrowing and fault == "f16" else np.float32
            out[...] = np.cumsum(x[:, None] * weight, -1, kind)[..., -1]

        def scatter(_, index, rows, out):
            out[index] = rows
            out[-1] += fault == "stray"

        return [PythonLaunch(product if op.cls is ClassId.PRODUCT else scatter, (*at.operands, *at.results))]


def small_graph():
    b, rng = GraphBuilder(), np.random.default_rng(0)
    x = b.input("x", (Rows(1, 4), 32))
    total = b.state("total", (1, 8))
    y = b.softmax(b.linear(x, b.constant(rng.standard_normal((8, 32)), format="q8_0")))
    return b.build({"y": y, "total": b.update(total, total + b.reduce(y, "sum", 0))})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_llama(folder, num_hidden_layers=3)


@pytest.fixture
def model(saved):
    return load(saved[0])


@pytest.fixture
def shims(saved, capsys):
    """Runs `shims check` on the tiny model and the board, and gives its status, output and errors."""

    def command(*words, source=saved[0]):
        size = ["--context", "16"] if source == saved[0] else []
        with pytest.raises(SystemExit) as exit:
            main(["check", str(source), "--chip", f"{HERE}:Board", *size, *map(str, words)])
        return exit.value.code, *capsys.readouterr()

    return command


def launches(report):
    return [launch for plan in report.plans for launch in plan.launches]


def test_the_reference_has_no_error_and_no_drift(model):
    report = check(model, ReferenceShim(), tokens=5)
    assert [(plan.name, plan.rows, plan.end.rows) for plan in report.plans] == [("wide", 5, 5), ("narrow", 1, 16)]
    assert {(launch.error, launch.drift) for launch in launches(report)} == {(0, 0)}
    assert all(plan.end.kl < 1e-14 and plan.end.same_top == 1 for plan in report.plans)


def test_an_honest_chip_passes_with_kernels_and_emulation_kept_apart(model):
    report = check(model, Board(Faults()), tokens=9)
    assert report.ok
    assert {launch.cls for launch in launches(report) if not launch.emulated} == {ClassId.PRODUCT, ClassId.SCATTER}
    assert all(launch.error <= launch.bound and launch.drift < 1e-5 for launch in launches(report))
    assert "kernel launches: 56 within the contract\nemulated launches: " in str(report)
    assert "layers.*.mlp:linear x3" in str(report)


@pytest.mark.parametrize("activations", ["two_pass_int8", "int8_act", "dequant"])
def test_the_lane_keeps_its_contract(saved, activations):
    report = check(load(saved[0], weights="q8_0"), LaneShim(Knobs(activations=activations)), tokens=70)
    assert report.ok, str(report)
    assert set(report.findings().values()) == {"kernel"}


def test_the_launch_that_breaks_is_named_and_those_after_it_only_drift(model):
    report = check(model, Board(Faults(fault="f16")), tokens=9)
    assert list(report.broken) == [f"wide/{FAULTY}", f"narrow/{FAULTY}"]
    assert (report.ok, report.first_broken) == (False, f"wide/{FAULTY}")
    wide = report.plans[0].launches
    at = [launch.name for launch in wide].index(FAULTY)
    assert max(launch.drift for launch in wide[:at]) < 1e-5 < wide[-1].drift


def test_an_operand_is_read_before_it_is_overwritten(model):
    report = check(model, Board(Faults(fault="stray")), tokens=9)
    assert {launch.cls for launch in report.broken.values()} == {ClassId.SCATTER}
    assert "must be exact" in str(report)


def test_a_launch_that_raises_is_reported(model):
    report = check(model, Board(Faults(fault="crash")), tokens=9)
    assert "on fire" in report.broken[f"wide/{FAULTY}"].reason
    assert [plan.end for plan in report.plans] == [None]


def test_a_prompt_longer_than_a_chunk(tmp_path):
    save_llama(tmp_path, num_hidden_layers=1, max_position_embeddings=300)
    report = check(load(tmp_path), Board(Faults()), tokens=260)
    assert [plan.rows for plan in report.plans] == [260, 1]
    assert max(launch.drift for launch in launches(report)) < 1e-5


def test_the_kl_is_that_from_transformers(saved, model):
    tokens = np.random.default_rng(0).integers(320, size=36, dtype=np.int32)[:20]
    got = model.decoder(Foreign()).feed(tokens, all_logits=True)
    end = check(model, Foreign(), tokens=20).plans[0].end
    assert end.kl == pytest.approx(mean_kl(logits_of(saved[1], tokens), got), rel=1e-3)


def test_nan_agrees_with_nothing():
    end = agreement(np.full((2, 3), np.nan), np.array([[1.0, 0, 0], [1.0, 0, 0]]))
    assert (end.kl, end.drift, end.same_top) == (np.inf, np.inf, 0)
    assert drift(np.array([np.nan, 3, 4.5]), np.array([np.nan, 3, 4])) == pytest.approx(0.1)


def test_a_graph_with_state_and_a_quantized_weight():
    report = check(small_graph(), Foreign(), inputs={"x": np.ones((3, 32))})
    (plan,) = report.plans
    assert (report.ok, plan.name, plan.rows, plan.end.kl) == (True, "main", 3, None)
    assert 1e-3 < plan.end.drift < 0.1
    assert plan.end.drift == pytest.approx(max(launch.drift for launch in plan.launches[1:]))


def test_with_no_contract_nothing_is_called_right(model):
    report = check(model, Board(Faults(fault="f16", declared=False)), tokens=4)
    assert "no bound can be given" in str(report)
    assert "within the contract" not in str(report)
    assert "kernel" not in report.findings().values()
    assert next(launch for launch in launches(report) if launch.name == FAULTY).bound is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": 1}, "tokens"),
        ({"tokens": 16, "context": 16}, "do not fit a context of 16"),
        ({"inputs": {}}, "language model"),
        ({"launch": "layers.1.mlp:linaer"}, r"unknown launch.*layers\.\*\.mlp:linear"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(ShimsError, match=message):
        check(model, ReferenceShim(), **options)


def test_a_sweep_goes_on_past_a_setting_that_fails(model):
    report = sweep(model, {fault: Board(Faults(fault=fault)) for fault in ("crash", "f16", "none")}, context=12)
    crash, rough, fine = report.settings
    assert not report.ok
    assert "on fire" in crash.error
    assert rough.ends["wide"].kl > 1000 * fine.ends["wide"].kl
    assert set(fine.seconds) == {"wide", "narrow"}


def test_the_command_in_json(shims):
    status, out, _ = shims("--knob", "fault=f16", "--json")
    report = json.loads(out)
    assert (status, report["version"], report["ok"], report["first_broken"]) == (1, 1, False, f"wide/{FAULTY}")
    assert set(report["plans"][0]["launches"][0]) >= {"name", "cls", "emulated", "error", "bound", "ratio", "drift"}


def test_the_command_on_a_graph(shims):
    status, out, _ = shims("--rows", 2, source=f"{HERE}:small_graph")
    assert status == 0
    assert "main plan, 2 rows" in out


@pytest.mark.parametrize(("name", "status", "count"), [(FAULTY, 1, 2), ("layers.*.mlp:linear", 0, 6)])
def test_one_launch_alone(shims, name, status, count):
    code, out, _ = shims("--knob", "fault=f16", "--launch", name, "--json")
    assert (code, sum(len(plan["launches"]) for plan in json.loads(out)["plans"])) == (status, count)


@pytest.mark.parametrize(("knob", "values"), [("kernels", ["true", "false"]), ("size=1,2", ["1", "2"])])
def test_the_sweep_command(shims, knob, values):
    status, out, _ = shims("--sweep", knob, source=f"{HERE}:small_graph")
    assert status == 0
    assert all(f"  {knob.partition('=')[0]}={value} " in out for value in values)
    assert "the speed is not the chip's" in out


def test_a_baseline_forgives_what_it_knows(shims, tmp_path):
    known = "--baseline", tmp_path / "gaps.json"
    assert shims(*known, "--knob", "fault=f16")[0] == 0
    assert shims(*known, "--knob", "fault=f16")[0] == 0
    status, out, _ = shims(*known)
    assert (status, f"better: wide/{FAULTY}: failed -> kernel" in out) == (0, True)
    status, out, _ = shims(*known, "--knob", "kernels=false")
    assert (status, "kernel -> emulated" in out) == (1, True)
    assert shims(*known, "--update-baseline")[0] == 0
    assert shims(*known, "--knob", "fault=f16")[0] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sweep", "size"], "no fixed set of values"),
        (["--sweep", "falt"], "Did you mean 'fault'"),
        (["--sweep", "fault=all"], "cannot be 'all'"),
        (["--sweep", "fault", "--launch", "x"], "cannot be used together"),
        (["--update-baseline"], "needs --baseline"),
        (["--rows", 4], "--tokens"),
    ],
)
def test_bad_command_lines(shims, words, message):
    status, _, err = shims(*words)
    assert (status, message in err) == (1, True), err
