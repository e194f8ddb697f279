"""`shims conform`, as a user runs it."""

import json

import numpy as np
import pytest

from shims import ConformReport, GraphBuilder, Rows, conform, load
from tests.support.paper import Foreign, Paper
from tests.tools.conform.honest import Honest, Unfinished
from tests.tools.conform.planted import PLANTED

HONEST = "tests.tools.conform.honest:Honest"
FAULTY = "tests.tools.conform.planted:AddsEpsOutsideTheRoot"
UNFINISHED = "tests.tools.conform.honest:Unfinished"


def test_json_counts_each_class(shims):
    result = shims("conform", HONEST, "--class", "SOFTMAX", "--class", "rms-norm", "--seed", 3, "--json")
    report = json.loads(result.out)
    assert (result.status, report["version"], report["ok"], report["seed"]) == (0, 1, True, 3)
    assert list(report["classes"]) == ["softmax", "rms_norm"]
    softmax = report["classes"]["softmax"]
    assert softmax["kernel"] > softmax["decomposed"] > 0 and 0 < softmax["ratio"] <= 1
    assert softmax["refusals"] == {"it has neither f64 nor e4m3": softmax["refused"]}


def test_a_failure_is_shrunk_saved_and_replayed(shims, project):
    result = shims("conform", "tests.tools.conform.planted:DropsTheTailOfARow", "--class", "reduce", "--max-cases", 9)
    (file,) = (project / "conform-failures").iterdir()
    assert result.status == 1 and f"saved as conform-failures/{file.name}" in result.out
    with np.load(file) as arrays:
        assert arrays["input.x0"].size == 1
        assert np.array_equal(arrays["expected.y0"], arrays["input.x0"])

    again = shims("conform", "tests.tools.conform.planted:DropsTheTailOfARow", "--replay", file)
    assert again.status == 1 and "did not write 1 of the 1 elements" in again.out
    mended = shims("conform", HONEST, "--replay", file)
    assert mended.status == 0 and "ok: 1 passed on kernels" in mended.out


def test_a_fault_in_a_part_is_saved_as_that_part():
    (first, *_) = conform(PLANTED["HasAFaultThatOnlyAPartMeets"][0](), parts=["rotation"], max_cases=3).failures
    assert first.case.startswith("rotate(") and first.shrunk.startswith("sub(f32[1, 1, 1], f32[1, 1, 1])")


def test_an_emulated_case_is_no_kernels_pass(shims):
    tally = conform(Unfinished(), parts=["rms_norm"]).classes["rms_norm"]
    assert tally.emulated and not tally.kernel
    assert conform(Unfinished(), parts=["add_norm"]).classes["add_norm"].decomposed == 0
    assert shims("conform", UNFINISHED, "--class", "rms_norm").status == 0
    result = shims("conform", UNFINISHED, "--class", "rms_norm", "--require-kernels")
    assert result.status == 1 and "the chip has no kernel for RMS_NORM" in result.out


@pytest.mark.parametrize("chip", [Foreign(), Paper()], ids=["foreign", "undeclared"])
def test_a_chip_on_paper_passes_by_emulation(chip):
    report = conform(chip, max_cases=10, mypy=False)
    assert report.ok, str(report)
    assert {(tally.emulated, tally.kernel) for tally in report.classes.values()} == {(10, 0)}


def test_a_baseline_fails_only_on_what_got_worse(shims, project):
    def run(chip, *more):
        return shims("conform", chip, "--class", "rms_norm", "--baseline", "gaps.json", *more)

    assert run(FAULTY).status == run(FAULTY).status == 0
    assert not (project / "conform-failures").exists()
    assert "better:" in run(HONEST).out
    assert run(HONEST, "--update-baseline").status == 0
    assert run(FAULTY).status == 1
    emulated = run(UNFINISHED)
    assert emulated.status == 1 and "kernel -> emulated" in emulated.out

    shims("conform", HONEST, "--class", "softmax", "--baseline", "gaps.json", "--update-baseline")
    assert {key.split("/")[0] for key in json.loads((project / "gaps.json").read_text())["findings"]} == {
        "rms_norm",
        "softmax",
    }


def test_a_held_rule_is_not_tested(shims):
    wrong = "conform", "tests.tools.conform.planted:HasAWrongRule", "--class", "rules"
    assert shims(*wrong, "--hold", "root_of_square").status == 0


def test_knobs_reach_the_chip(shims):
    result = shims("conform", "mine:Dialled", "--knob", "width=16", "--class", "rotation", "--max-cases", 1)
    assert result.status == 0 and result.out.startswith("[bold]dialled:16:fast")


def test_cases_come_from_a_model(shims, model):
    result = shims("conform", FAULTY, "--from", model, "--weights", "q8_0", "--context", 16, "--no-mypy", "--json")
    report = json.loads(result.out)
    assert result.status == 1 and report["classes"]["product"]["kernel"] and report["classes"]["quantize"]["kernel"]
    assert {failure["part"] for failure in report["failures"]} == {"rms_norm"}
    assert "from layers.0." in report["failures"][0]["case"]
    assert conform(Honest(), source=load(model), max_elements=512, mypy=False).ok


def test_a_rule_is_tested_where_a_graph_makes_it_match():
    b = GraphBuilder()
    x = b.input("x", (Rows(1, 3), 5))
    graph = b.build({"y": b.rms_norm(x / 7, b.constant(np.ones(5)))})
    report = conform(Honest(), source=graph, mypy=False)
    assert isinstance(report, ConformReport) and report.rules == {"subtract_negated": 0, "times_reciprocal": 1}
    assert "rule subtract_negated: no rewrite of it has passed" in str(report)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--class", "sofmax"], "Did you mean 'softmax'?"),
        (["--seed", -1], "seed"),
        (["--max-elements", 0], "max_elements"),
        (["--max-cases", 0], "max_cases"),
        (["--timeout", "nan"], "the timeout must be above 0"),
        (["--hold", "nothing"], "unknown rule"),
        (["--replay", "missing.npz"], "missing.npz: No such file"),
        (["--replay", "mine.py"], "not a .npz file"),
        (["--save", "mine.py"], "it is not a folder"),
        (["--baseline", "mine.py"], "not a baseline"),
        (["--update-baseline"], "no baseline to update"),
        (["--weights", "q8_0"], "name one with --from"),
    ],
)
def test_bad_input_is_named(shims, words, message):
    result = shims("conform", "reference", *words)
    assert result.status == 1 and message in result.err and not result.out
