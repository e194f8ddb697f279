"""The tools on plans that have a fallback, or engines."""

import json
import re

import pytest

from shims import (
    Arithmetic,
    ClassId,
    Contract,
    DType,
    Fits,
    GraphBuilder,
    Rates,
    ShimsError,
    Split,
    assume,
    check,
    chip_table,
    conform,
    ops,
    plan,
    profile,
    what_next,
    why,
)
from tests.support.graphs import Scripted, normal
from tests.support.sketches import ProductLink, Sketch, dropped_tail

HERE = "tests.tools.reports.test_split"
ROWS, WIDTH = 4, 64
NBYTES = 4 * ROWS * WIDTH


class Npu(Sketch):
    """Two engines, a kernel for products, and no softmax."""

    def __init__(self):
        super().__init__(refused={ClassId.SOFTMAX: "no softmax"}, link=ProductLink())

    def name(self):
        return "npu"

    def fits(self, op, g):
        return Fits(engine="matrix" if op.cls is ClassId.PRODUCT else "vector")

    def rates(self):
        return Rates(memory_bytes=1e13, float_ops=1e12, engine_ops={"vector": 1e9}, transfer_bytes=1e13)


class Host(Sketch):
    """Much coarser than the chip, so that the chip's contract would not pass it."""

    def __init__(self, link=None):
        super().__init__([ClassId.SOFTMAX], link=link)
        self.contract = Contract(name="coarse", classes={"softmax": Arithmetic(result=DType.BF16)})

    def name(self):
        return "host"

    def rates(self):
        return Rates(memory_bytes=1e9, transfer_bytes=1e13)


def graph():
    b = GraphBuilder()
    first, second = (b.constant(normal(WIDTH, WIDTH, seed=seed) / 8) for seed in (1, 2))
    x = b.linear(b.input("x", (ROWS, WIDTH)), first)
    return b.build({"y": -b.linear(ops.Softmax(x, 1), second)})


class Fusing(Scripted):
    def __init__(self):
        super().__init__()


def chain():
    b = GraphBuilder()
    return b.build({"y": -ops.Tanh(ops.Exp(b.input("x", (ROWS, WIDTH))))})


SPLIT = (f"{HERE}:graph", "--chip", f"{HERE}:Npu", "--fallback", f"{HERE}:Host")
PLACES = [
    ("kernel", "npu", "chip matrix"),
    ("transfer", "host", "to fallback"),
    ("emulated", "host", "fallback"),
    ("transfer", "npu", "to chip"),
    ("kernel", "npu", "chip matrix"),
    ("emulated", "npu", "chip vector"),
]


def places(report):
    return [(launch.kind, launch.chip, launch.place) for launch in report.plans[0].launches]


def test_each_launch_is_held_to_its_own_chips_contract():
    report = check(graph(), Split(Npu(), Host()))
    assert report.ok, report
    assert places(report) == PLACES
    assert (report.contract.name, report.fallback, report.fallback_contract.name) == ("f32", "host", "coarse")
    softmax = report.plans[0].launches[2]
    assert 1e-6 < softmax.error <= softmax.bound


def test_a_fault_of_the_fallback_is_laid_at_its_door():
    report = check(graph(), Split(Npu(), Host(ProductLink(dropped_tail)), {ClassId.PRODUCT: "fallback"}))
    assert "first to break the contract: main/linear, on host" in str(report)


def test_a_fallback_with_no_contract_is_unbounded_and_the_chip_is_not():
    text = str(check(graph(), Split(Npu(), Sketch([ClassId.SOFTMAX], contract=False))))
    assert "kernel launches: 2 within the contract" in text
    assert "emulated launches on the fallback: 1 unbounded" in text
    assert "The fallback's errors were measured" in text


def test_each_launch_is_timed_against_its_own_device_and_engine(tmp_path):
    report = profile(graph(), Split(Npu(), Host()), runs=1)
    assert places(report) == PLACES
    assert (report.limits.rates, report.fallback_limits.rates) == (Npu().rates(), Host().rates())
    product, crossing, softmax, _, _, negation = report.plans[0].launches
    assert (product.limited_by, product.least_seconds) == ("arithmetic", 2 * ROWS * WIDTH * WIDTH / 1e12)
    assert (negation.limited_by, negation.least_seconds) == ("arithmetic", ROWS * WIDTH / 1e9)
    assert (softmax.limited_by, softmax.least_seconds) == ("memory", 2 * NBYTES / 1e9)
    assert (crossing.limited_by, crossing.least_seconds) == ("transfer", 2 * NBYTES / 1e13)
    assert (crossing.nbytes, crossing.kernels) == (NBYTES, ())
    report.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["cat"] for event in events if event.get("cat", "").islower()] == [kind for kind, _, _ in PLACES]


@pytest.mark.parametrize("command", [["plan"], ["check"], ["profile", "--runs", 1]])
def test_json_and_pages_name_the_chip_and_engine_of_each_launch(shims, tmp_path, command):
    status, out = shims(*command, *SPLIT, "--json", "--html", tmp_path / "page.html")
    assert status == 0, out
    report = json.loads(out)
    assert (report["chip"], report["fallback"]) == ("npu", "host")
    assert [(each["chip"], each["engine"], each["transfer"]) for each in report["plans"][0]["launches"]] == [
        ("npu", "matrix", False),
        ("host", None, True),
        ("host", None, False),
        ("npu", None, True),
        ("npu", "matrix", False),
        ("npu", "vector", False),
    ]
    page = (tmp_path / "page.html").read_text()
    assert "2 kernel launches, 2 emulated" in page
    assert "host; coarse" in page
    assert re.findall(r'class="key (hue-\d)">([^<]*)', page) == [
        ("hue-0", "chip matrix"),
        ("hue-1", "chip vector"),
        ("hue-2", "fallback"),
    ]
    assert re.findall(r'<g class="box ([^"]*)"', page) == [
        "kernel placed hue-0",
        "transfer",
        "emulated placed hue-2",
        "transfer",
        "kernel placed hue-0",
        "emulated placed hue-1",
    ]


def test_the_text_shows_transfers_apart(shims):
    _, out = shims("check", *SPLIT)
    assert re.search(r"transfer +transfer +to fallback", out)
    assert "kernel launches: 2 within the contract" in out
    assert "transfers: 2 within the contract" in out
    _, out = shims("profile", *SPLIT, "--runs", 1)
    assert "fallback: host; limits: 1.00 GB/s from memory" in out
    assert "Emulated launches: 2." in out
    assert "Transfers: 2." in out


def test_a_move_to_the_fallback_is_a_regression_and_a_move_back_is_not(shims, tmp_path):
    on_chip, pinned = (("check", *SPLIT, "--baseline", tmp_path / name) for name in ("a.json", "b.json"))
    pin = "--pin", "PRODUCT=fallback"
    assert shims(*on_chip)[0] == shims(*on_chip)[0] == 0
    status, out = shims(*on_chip, *pin)
    assert status == 1
    assert "worse: main/linear: kernel -> emulated fallback" in out
    assert shims(*pinned, *pin)[0] == 0
    status, out = shims(*pinned)
    assert status == 0
    assert "better: main/linear: emulated fallback -> kernel" in out


def test_an_op_that_vanishes_into_a_fusion_on_the_fallback_is_a_regression(shims, tmp_path):
    command = "check", f"{HERE}:chain", "--chip", "@Wired", "--fallback", f"{HERE}:Fusing", "--baseline", tmp_path / "b"
    pins = "--pin", "exp=fallback", "--pin", "tanh=fallback"
    assert shims(*command, *pins)[0] == 0
    status, out = shims(*command, *pins, "--pin", "neg=fallback")
    assert status == 1
    assert "worse: main/chain (exp + tanh + neg): new -> emulated fallback" in out


def test_a_model_runs_with_a_pin_and_a_knob_of_the_fallback(shims, folder):
    options = "--chip", "@Sketch", "--fallback", "lane", "--pin", "layers.*.mlp=fallback", "--context", 32
    status, out = shims("plan", folder, *options, "--fallback-knob", "activations=dequant", "--json")
    assert status == 0, out
    report = json.loads(out)
    assert report["fallback_contract"]["name"] == "Dequant"
    launches = [each for each in report["plans"][0]["launches"] if not each["transfer"]]
    assert {each["chip"] for each in launches if ".mlp" in each["name"]} == {report["fallback"]}
    assert {each["chip"] for each in launches if ".self_attn" in each["name"]} == {"sketch"}

    run = "run", folder, "--ids", "-p", "1 15 7", "-n", 4, "-q", "--context", 32
    split = shims(*run, "--chip", "@Sketch", "--fallback", "reference", "--pin", "layers.*.mlp=fallback")
    assert split == (0, shims(*run, "--chip", "reference")[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--pin", "SOFTMAX=fallback"], "--pin needs --fallback CHIP"),
        (["--fallback-knob", "threads=1"], "--fallback-knob needs --fallback CHIP"),
        (["--fallback", "lame"], "lane"),
        (["--fallback", "lane", "--fallback-knob", "thread=1"], "threads"),
        (["--fallback", "reference", "--pin", "SOFTMAX"], "--pin takes OP=chip or OP=fallback"),
        (["--fallback", "reference", "--pin", "SOFTMAX=gpu"], "'gpu'"),
        (["--fallback", "reference", "--pin", "nothing=chip"], "'nothing'"),
        (["--fallback", "reference", "--pin", "SOFTMAX=chip"], "no softmax"),
    ],
)
def test_bad_options_are_explained(shims, options, message):
    status, out = shims("plan", *SPLIT[:3], *options)
    assert status == 1
    assert out.startswith("error: ")
    assert message in out


@pytest.mark.parametrize("tool", [conform, lambda x: why(graph(), x), lambda x: what_next(graph(), x)])
def test_tools_for_one_chip_refuse_two(tool):
    with pytest.raises(ShimsError, match=r"examines one chip, not a Split: pass its \.chip"):
        tool(Split(Npu(), Host()))


def test_the_table_of_chips_shows_both():
    table = chip_table({"pair": Split(Npu(), Host())})
    assert [(chip.label, chip.name) for chip in table.chips] == [("pair", "npu"), ("pair's fallback", "host")]


def test_an_assumed_class_keeps_the_fallback_its_pins_and_the_rates():
    made = plan(graph(), assume(Split(Npu(), Host(), {"neg": "fallback"}), ["softmax"]))
    assert [each.name for each in made.launches if each.fallback and not each.transfer] == ["neg"]
    assert made.estimate is not None
