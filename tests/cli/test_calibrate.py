"""`shims calibrate`, and `--calibration`."""

import numpy as np
import pytest

from shims import Calibration, Rows, load
from shims.models.workload import sample_text
from shims.planner.prepare import calibrated_form
from shims.tools.calibrate.observer import Observer


@pytest.fixture
def data(project):
    (project / "data").mkdir()
    for number in range(3):
        np.savez(project / "data" / f"{number}.npz", x=np.full((number + 1, 32), number - 0.5))
    return project / "data"


def test_it_writes_the_ranges(shims, data):
    result = shims("calibrate", "mine:doubled", "--data", data, "-o", "c.json")
    assert result.out == "2 values, by minmax over 3 samples\nUse it with: --calibration c.json\n"
    assert [(each.low, each.high) for each in Calibration.load("c.json").values.values()] == [(-0.5, 1.5), (-1, 3)]


def test_a_language_model_reads_a_text_and_its_ranges_serve_both_plans(shims, project, model):
    (project / "story.txt").write_text(sample_text(), "utf-16")
    words = "--data", "story.txt", "--context", 80, "--samples", 2, "--method", "mse", "-o", "c.json"
    assert "by mse over 2 samples" in shims("calibrate", model, *words).out
    calibration = Calibration.load("c.json")
    for rows in 1, Rows(2, 16):
        graph = calibrated_form(load(model).graph(rows, 32))
        assert calibration.of(graph)[graph.outputs["logits"]].high > 0


def test_a_failure_keeps_the_older_file_and_leaves_no_other(shims, project, data, monkeypatch):
    (project / "c.json").write_text("older")
    np.savez(data / "3.npz", x=np.full((1, 32), np.nan))
    before, words = {*project.iterdir(), project / "__pycache__"}, ("calibrate", "mine:doubled", "--data", data)
    result = shims(*words, "-o", "c.json")
    assert result.status == 1
    assert "3.npz: input 'x' holds NaN" in result.err

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Observer, "add", interrupt)
    assert shims(*words, "-o", "c.json").status == 130
    assert (project / "c.json").read_text() == "older"
    assert set(project.iterdir()) <= before


@pytest.mark.parametrize(("output", "message"), [("no/c.json", "does not exist"), ("all.npz", "this command reads it")])
def test_an_output_that_cannot_be_written_is_refused_at_once(shims, output, message):
    np.savez("all.npz", x=np.ones((4, 32)))
    assert message in shims("calibrate", "mine:doubled", "--data", "all.npz", "-o", output).err


@pytest.mark.parametrize("name", ["0.npz", "config.json"])
def test_no_sample_or_part_of_a_model_is_replaced(shims, data, name):
    (data / name).write_text("my only copy")
    assert "this command reads it" in shims("calibrate", "mine:doubled", "--data", data, "-o", data / name).err
    assert (data / name).read_text() == "my only copy"


def test_a_page_does_not_replace_the_new_calibration(shims, data):
    words = "--data", data, "--min-sqnr", 1, "-o", "new", "--html", "./new"
    assert "--output and --html both name new" in shims("precision", "mine:doubled", *words).err


@pytest.fixture
def on_chip(shims, data):
    """The words that name a calibrated graph on an emulated integer chip."""
    shims("calibrate", "mine:doubled", "--data", data, "-o", "c.json")
    return "mine:doubled", "--chip", "tests.support.integer:PaperNpu", "--calibration", "c.json"


@pytest.mark.parametrize("command", ["run", "plan", "check", "profile --runs 1", "warm"])
def test_every_command_takes_it(shims, on_chip, command):
    assert shims(*command.split(), *on_chip).status == 0
    assert shims(*command.split(), *on_chip[:-2]).status == 1


def test_why_takes_it(shims, on_chip):
    assert "quantized_linear" in shims("why", *on_chip).out
    assert "quantized_linear" not in shims("why", *on_chip[:-2]).out


def test_conform_takes_its_cases_from_the_integer_ops(shims, on_chip):
    source, _, chip, *calibration = on_chip
    words = "conform", chip, "--class", "quantized_product", "--class", "fixed_point_chain", "--class", "affine"
    assert "1 emulated, 0 refused" in shims(*words, "--from", source, *calibration).out
    assert "needs static scales" in shims(*words, "--from", source).err
    assert "name one with --from" in shims(*words, *calibration).err


def test_a_sweep_takes_it(shims, on_chip, data):
    words = "--chip", "integer-npu", "--data", data, "--sweep", "weight_bits=8"
    assert shims("eval", *on_chip, *words).status == 0


def test_one_for_another_graph_is_refused_by_any_chip(shims, on_chip, model):
    for chip in "integer-npu", "reference":
        assert "made for another graph" in shims("plan", model, "--chip", chip, "--calibration", "c.json").err
    assert "made for another graph" in shims("tune", model, "--max-kl", 1, "--calibration", "c.json").err


def test_a_chip_with_no_static_formats_says_that_it_has_no_use_for_it(shims, on_chip):
    result = shims("plan", *on_chip, "--chip", "reference")
    assert "has no static formats, so --calibration changes nothing" in result.err
    assert "refused calibration" in result.out


def test_a_search_writes_only_what_meets_its_goal(shims, project, on_chip, data):
    before, words = (project / "c.json").read_text(), ("precision", *on_chip, "--data", data)
    assert shims(*words).status == 0
    assert shims(*words, "--min-sqnr", 200).status == 1
    assert "this command reads it" in shims(*words, "--html", "c.json").err
    assert shims(*words, "--min-sqnr", 70, "-o", "wide.json").status == 0
    assert (project / "c.json").read_text() == before
    assert Calibration.load("wide.json").values["linear"].bits == 16
    sent = shims(*words, "--min-sqnr", 70, "--no-widening", "--fallback", "reference", "-o", "split.json")
    assert "Use it with: --calibration split.json --fallback reference" in sent.out
