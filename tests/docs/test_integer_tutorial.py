"""The integer tutorial does what it says. Its commands run in this process, which saves starting one for each."""

import io
import runpy
import shlex
from contextlib import chdir, redirect_stderr, redirect_stdout

import numpy as np
import pytest

from shims import IntegerShim, calibrate, load_graph, plan
from shims.cli import main
from tests.docs.pages import blocks, edit, outline


def printed_by(line):
    """It must succeed, unless it says that it fails."""
    with redirect_stdout(text := io.StringIO()), redirect_stderr(text), pytest.raises(SystemExit) as exit:
        main(shlex.split(line, comments=True)[1:])
    assert exit.value.code == int(line.endswith("# fails")), text.getvalue()
    return text.getvalue()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder in which the page's script has run, and that script's variables."""
    folder, (script, command) = tmp_path_factory.mktemp("digits"), blocks("integer-tutorial.md")[:2]
    edit(folder, *script)
    with chdir(folder):
        return folder, runpy.run_path(command[1].removeprefix("python ").strip())


def test_the_tutorial(trained, monkeypatch):
    monkeypatch.chdir(trained[0])
    for language, block in blocks("integer-tutorial.md")[2:]:
        if language == "sh":
            printed = "".join(map(printed_by, block.splitlines()))
        else:
            for line in block.splitlines():
                assert outline(line.removesuffix("...")) in outline(printed), printed
    assert "fc2:add" in (trained[0] / "bits.html").read_text("utf-8")


def test_digits_lose_at_most_a_point_of_top_1_on_the_integer_npu(trained):
    folder, script = trained
    graph, pixels, labels = load_graph(folder / "digits.graph"), script["pixels"][1000:], script["labels"][1000:]
    made = plan(graph, IntegerShim(), calibration=calibrate(graph, folder / "seen.npz"))
    assert not any(part.multiply_adds for part in made.partitions if part.fallback)
    ours = np.mean([made.run({"pixels": x[None]})["logits"].argmax() for x in pixels] == labels)
    assert ours >= script["network"].score(pixels, labels) - 0.01 > 0.85
