"""`shims eval`, and `shims check --text`."""

import io
import json

import numpy as np
import pytest

from shims import ReferenceShim, evaluate, load
from tests.support.checkpoints import CORPUS

METRIC = """
def largest(outputs, baseline, sample):
    return abs(outputs["file"] - sample["x"]).max(-1)
"""


@pytest.fixture
def run(shims, model, project):
    (project / "text.txt").write_text(CORPUS, "utf-8")
    return lambda *words, command="eval": shims(command, model, "--chip", "reference", "--context", 64, *words)


def test_a_text_however_it_was_saved_or_given(run, model, project, monkeypatch):
    clean = run("--text", "text.txt", "--weights", "q4_0", "--json")
    report, wanted = json.loads(clean.out), evaluate(load(model, "q4_0"), ReferenceShim(), CORPUS, context=64)
    assert (clean.status, report["version"], report["perplexity"]) == (0, 1, wanted.perplexity)
    assert report["baseline_perplexity"] == wanted.baseline_perplexity != report["perplexity"]
    assert "evaluating" in clean.err

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CORPUS.replace("\n", "\r\n").encode("utf-8-sig"))))
    assert json.loads(run("--text", "-", "--weights", "q4_0", "--json").out) == report | {"source": "stdin"}


def test_a_sweep_with_a_page(run, project):
    result = run("--text", "text.txt", "--chip", "mine:Dialled", "--sweep", "mode", "--windows", 2, "--html", "e.html")
    assert result.status == 0 and "126 tokens predicted, in 2 windows of up to 64" in result.out
    page = (project / "e.html").read_text()
    for label in "float baseline", "mode=fast", "mode=exact":
        assert label in result.out and label in page
    assert page.count("<polyline") == 2 and page.count("<circle") == 4


def test_a_sweep_leaves_out_values_that_do_not_go_with_the_other_knobs(shims):
    words = "check", "mine:doubled", "--chip", "tensor-core", "--knob", "operands=e4m3", "--sweep"
    result = shims(*words, "gpu")
    assert result.status == 0 and "gpu=ada" in result.out and "gpu=h100" in result.out and "v100" not in result.out
    assert "note: gpu=v100 is left out: tensor-core: the v100 has no e4m3" in result.err
    assert shims(*words, "gpu=v100,h100").status == 1
    hopeless = shims(*words, "gpu", "--knob", "scaling=fine")
    assert hopeless.status == 1 and "scaling cannot be 'fine'" in hopeless.err and "note" not in hopeless.err


def test_check_takes_a_text(run):
    own, sample = (run(*words, "--tokens", 8, "--json", command="check") for words in (["--text", "text.txt"], []))
    assert own.status == sample.status == 0 and own.out != sample.out


@pytest.mark.parametrize(
    ("data", "words", "cause"),
    [
        (b"", [], "bad is empty"),
        (b"a", [], "bad is too short"),
        (b"\x7fELF\2\1\1\0", [], "bad: a binary file"),
        (None, [], "bad: No such file"),
        (b"two words", ["--context", 9999], "past the maximum"),
        (b"two words", ["--html", "nowhere/e.html"], "cannot write nowhere/e.html"),
        (b"two words", ["--sweep", "speed"], "knob 'speed'"),
    ],
)
def test_bad_input_is_named_before_any_run(run, project, data, words, cause):
    if data is not None:
        (project / "bad").write_bytes(data)
    result = run("--text", "bad", *words)
    assert (result.status, result.out) == (1, "") and cause in result.err and "evaluating" not in result.err


def test_a_graph_on_data_with_a_metric(shims, project):
    x = np.random.default_rng(0).standard_normal((10, 32), np.float32)
    np.savez(project / "data.npz", x=x, labels=x.argmax(-1))
    (project / "scoring.py").write_text(METRIC)
    words = "eval", "mine:doubled", "--chip", "reference", "--data", "data.npz", "--metric", "scoring.py:largest"
    report = json.loads(shims(*words, "--json").out)
    assert (report["version"], report["samples"], report["sqnr"], report["top1"]) == (1, 3, "Infinity", 1)
    assert report["metric"] == pytest.approx(abs(x).max(-1).mean())
    encoded = shims(*words, "--weights", "q8_0", "--html", "e.html")
    assert encoded.status == 0 and "inf" not in encoded.out and "top-5" in encoded.out
    assert "SQNR against float" in (project / "e.html").read_text()


def test_the_baseline_has_the_very_weights_that_were_reencoded(shims, project):
    np.savez(project / "data.npz", x=np.random.default_rng(0).standard_normal((2, 1024), np.float32))
    words = "tests.tools.test_check_faults:never_the_same", "--chip", "reference", "--data", "data.npz"
    assert 35 < json.loads(shims("eval", *words, "--weights", "q8_0", "--json").out)["sqnr"] < 55
