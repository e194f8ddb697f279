"""No way of answering lets a new class through unnoticed."""

import sys
import textwrap
from importlib import import_module

import pytest

from shims import ClassId, ReferenceShim, ShimsError, conform
from shims.tools.conform import typecheck

HEAD = """\
import typing
from typing import Any, assert_never

import shims
from shims import ClassId, Native, ReferenceShim, Support

TABLE = dict.fromkeys(ClassId, Native())


def shrug(cls: object) -> Support:
    return Native()


class Chip(ReferenceShim):
"""
EVERY = " | ".join(f"ClassId.{cls.name}" for cls in ClassId)
MOST = EVERY.replace(" | ClassId.GATHER", "")


def answers(cases, ending="case _:\n    assert_never(cls)", parameter="cls: ClassId", before="pass"):
    arms = "".join(f"case {pattern}:\n    return Native()\n" for pattern in cases) + ending
    return method(f"{before}\nmatch cls:\n{textwrap.indent(arms, '    ')}", parameter)


def method(body, parameter="cls: ClassId"):
    return f"def supports(self, {parameter}) -> Support:\n{textwrap.indent(body, '    ')}\n"


DODGES = {
    "a catch-all": (answers([EVERY], "case _:\n    return Native()"), "`case _` catches every class"),
    "a capture": (answers([EVERY], "case other:\n    return Native()"), "`case other` catches every class"),
    "a class pattern": (answers([EVERY, "ClassId()"]), "`case ClassId()` does not name a class"),
    "a class pattern among others": (answers([f"{EVERY} | str()"]), "`case str()` does not name a class"),
    "a guarded catch-all": (answers([EVERY, "_ if cls"]), "`case _` does not name a class"),
    "a lookup": (method("return TABLE[cls]"), "answers without naming the classes"),
    "a lookup first": (answers([EVERY], before="if cls in TABLE:\n    return TABLE[cls]"), "without naming"),
    "delegation": (method("return super().supports(cls)"), "answers without naming the classes"),
    "an untyped subject": (answers([EVERY], parameter="cls"), "not annotated as ClassId"),
    "a subject of any type": (answers([EVERY], parameter="cls: Any"), "not annotated as ClassId"),
    "another subject": (answers([EVERY], before="cls = typing.cast(Any, cls)"), "`cls` is assigned to"),
    "no ending": (answers([EVERY], ""), "does not end in `assert_never(cls)`"),
    "another ending": (answers([EVERY], "case _:\n    return shrug(cls)"), "catches every class"),
    "a silenced ending": (answers([EVERY], "case _:\n    assert_never(cls)  # type: ignore"), "silences"),
    "a class behind a guard": (answers([MOST, "ClassId.GATHER if TABLE"]), "does not name GATHER"),
    "a lambda": ("supports = lambda self, cls: Native()\n", "must be a `match`"),
}
SOUND = {
    "the usual way": answers([EVERY]),
    "a guard before the answer": answers(["ClassId.GATHER if TABLE", EVERY]),
    "a named ending": answers([EVERY], "case other:\n    typing.assert_never(other)"),
    "an ending after the match": answers([EVERY], "") + "    assert_never(cls)\n",
    "dotted and quoted names": answers([EVERY.replace("ClassId", "shims.ClassId")], parameter='cls: "shims.ClassId"'),
}


@pytest.fixture
def chip(tmp_path, monkeypatch):
    """Makes a chip, in a package of its own, with this `supports`."""
    monkeypatch.syspath_prepend(tmp_path)

    def written(supports, head=HEAD):
        (tmp_path / "board").mkdir()
        (tmp_path / "board" / "__init__.py").touch()
        (tmp_path / "board" / "chip.py").write_text(head + textwrap.indent(supports, "    "))
        return import_module("board.chip").Chip()

    yield written
    for name in "board", "board.chip":
        sys.modules.pop(name, None)


def reasons(shim, mypy=False):
    return [failure.reason for failure in conform(shim, parts=["coverage"], mypy=mypy).failures]


@pytest.mark.parametrize("name", DODGES)
def test_a_dodge_is_rejected_with_its_line(chip, name, tmp_path):
    source, words = DODGES[name]
    found = [reason for reason in reasons(chip(source)) if words in reason]
    assert found
    file, line, _ = found[0].split(":", 2)
    assert file == str(tmp_path / "board" / "chip.py")
    assert 0 < int(line) - HEAD.count("\n") <= source.count("\n")


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_match_passes(chip, name):
    assert reasons(chip(SOUND[name])) == []


def test_a_missing_class_is_found_in_the_source_at_run_time_and_by_mypy(chip, tmp_path):
    (tmp_path / "mypy.ini").write_text("[mypy]\nignore_errors = True\n")
    source, asked, checked = reasons(chip(answers([MOST])), mypy=True)
    assert source.endswith("the match does not name GATHER")
    assert asked == "supports() has no answer for GATHER"
    assert checked.startswith(str(tmp_path / "board" / "chip.py")) and "ClassId.GATHER" in checked


def test_mypy_passes_a_sound_chip(chip):
    report = conform(chip(answers([EVERY])), parts=["coverage"])
    assert report.ok and report.mypy, str(report)


def test_a_file_may_not_turn_mypy_off(chip):
    (reason,) = reasons(chip(answers([EVERY]), head=f"# mypy: ignore-errors\n{HEAD}"))
    assert reason.endswith("chip.py:1: this silences the type check")


def test_a_wrong_answer_is_named(chip):
    (reason,) = reasons(chip(answers([MOST], "case ClassId.GATHER:\n    return True\ncase _:\n    assert_never(cls)")))
    assert "supports() answered True" in reason


def test_source_that_cannot_be_read_does_not_pass():
    scope = {}
    exec(HEAD + textwrap.indent(answers([EVERY]), "    "), scope)
    assert "cannot be read" in reasons(scope["Chip"]())[0]


def test_without_mypy_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(typecheck, "find_spec", lambda name: None)
    with pytest.raises(ShimsError, match=r"clone.*\.\[conform\]"):
        conform(ReferenceShim(), parts=["coverage"])
    assert "mypy was not run" in str(conform(ReferenceShim(), parts=["coverage"], mypy=False))
