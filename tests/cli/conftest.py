import sys
from typing import NamedTuple

import pytest

from shims.cli import main
from tests.support.checkpoints import save_llama

USERS_CODE = """
from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import BaseModel, Field

from shims import GraphBuilder, ReferenceShim, Rows

if TYPE_CHECKING:
    from nowhere import Board


class Dials(BaseModel):
    width: Literal[8, 16] = 8
    mode: Literal["fast", "exact"] = "fast"
    label: str = ""
    fuse_all: bool = True
    depth: int | None = Field(1, gt=0)


class Dialled(ReferenceShim):
    def __init__(self, dials: Dials | None = None, board: Board | None = None) -> None:
        self.dials = dials

    def name(self) -> str:
        return f"[bold]dialled:{self.dials.width}:{self.dials.mode}"


class Untyped(ReferenceShim):
    def __init__(self, dials): ...


class Unplugged(ReferenceShim):
    def __init__(self) -> None:
        raise OSError("no board")


def doubled():
    b = GraphBuilder()
    return b.build({"file": b.linear(b.input("x", (Rows(1, 4), 32)), b.constant(2 * np.eye(32)))})


def misshapen():
    b = GraphBuilder()
    return b.input("x", (2,)) + b.input("y", (3,))


def forgetful():
    pass
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_llama(folder, tokenizer=True, num_hidden_layers=5)
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A current folder that holds a user's chips and graphs in mine.py."""
    (tmp_path / "mine.py").write_text(USERS_CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("mine", None)


@pytest.fixture
def shims(project, capsys):
    """Runs a command line in this process."""

    def command(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(word) for word in words])
        return Result(exit.value.code, *capsys.readouterr())

    return command
