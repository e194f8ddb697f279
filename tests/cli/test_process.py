"""The command as a process of its own, with real pipes, terminals and signals."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from subprocess import PIPE

import pytest

from tests.support.checkpoints import save_llama


def start(*words, stderr=PIPE, **environment):
    line = [sys.executable, "-m", "shims", *map(str, words)]
    return subprocess.Popen(line, stdout=PIPE, stderr=stderr, env=os.environ | environment)


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """The words of a command that would write for a very long time."""
    folder = tmp_path_factory.mktemp("endless")
    save_llama(folder, max_position_embeddings=50_000, eos_token_id=None)
    return "run", folder, "--ids", "-qp", "1 2", "-n", 50_000, "--context", 50_000, "--chip", "reference"


def test_version():
    assert start("--version").communicate() == (f"chip-shims {version('chip-shims')}\n".encode(), b"")


def test_ctrl_c_exits_quietly(endless):
    process = start(*endless)
    assert process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", 130)


def test_a_reader_that_leaves_early(endless, model):
    for words in endless, ("plan", model, "--chip", "reference"):
        with start(*words) as process:
            process.stdout.close()
            assert process.stderr.read() == b""
        assert process.returncode == 1


def test_an_output_that_cannot_hold_the_answer(model):
    words = "run", model, "-qp", "naïve", "-n", 40, "--temperature", 5, "--seed", 0, "--chip", "reference"
    process = start(*words, PYTHONIOENCODING="ascii")
    out, err = process.communicate()
    assert (process.returncode, err) == (0, b"")
    assert b"\\ufffd" in out


def test_progress_is_drawn_on_a_terminal(project):
    screen, terminal = pty.openpty()
    process = start("run", "mine:doubled", "-q", stderr=terminal, TERM="xterm")
    os.close(terminal)
    drawn = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as reader:
        while piece := reader.read(4096):
            drawn += piece
    assert process.communicate()[0].startswith(b"file : f32[4, 32]")
    assert b"packing weights" in drawn
    assert b"\x1b[" in drawn
