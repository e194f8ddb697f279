import json

import pytest

from shims.tools.baseline import BaselineError, against_baseline

KNOWN = {"a": "kernel", "b": "emulated", "c": "refused", "d": "failed"}


@pytest.fixture
def path(tmp_path):
    assert against_baseline(tmp_path / "gaps.json", "conform", KNOWN).written
    return tmp_path / "gaps.json"


def test_the_first_run_writes_one_versioned_file(path):
    assert json.loads(path.read_text()) == {"version": 1, "tool": "conform", "findings": KNOWN}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("changed", "worse", "better"),
    [
        ({}, [], []),
        ({"a": "emulated", "d": "kernel"}, ["a"], ["d"]),
        ({"a": "unbounded", "b": "refused", "c": "failed"}, ["a", "b", "c"], []),
        ({"new": "failed", "newer": "emulated"}, ["new"], []),
    ],
)
def test_only_regressions_fail(path, changed, worse, better):
    before = path.read_bytes()
    comparison = against_baseline(path, "conform", KNOWN | changed)
    assert [change.key for change in comparison.regressions] == worse
    assert [change.key for change in comparison.improvements] == better
    assert comparison.ok == (not worse)
    assert path.read_bytes() == before


def test_a_kernel_that_gives_way_to_emulated_parts_is_a_regression(path):
    comparison = against_baseline(path, "conform", {"part of a": "emulated", "b": "emulated"})
    assert "worse: part of a: new -> emulated" in comparison.text()
    assert comparison.absent == ("a", "c", "d")


def test_an_update_replaces_the_findings(path):
    assert against_baseline(path, "conform", {"a": "failed"}, update=True).ok
    assert json.loads(path.read_text())["findings"] == {"a": "failed"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(path, encoding):
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert against_baseline(path, "conform", KNOWN).known == ("d",)


@pytest.mark.parametrize("update", [False, True])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ('{"version": 1, "tool"', "not valid JSON"),
        ("[]", "JSON object"),
        ('{"version": 2, "anything": 0}', "version 2"),
        ('{"version": 1, "tool": "why", "findings": {}}', "'why', not of 'conform'"),
        ('{"version": 1, "tool": "conform", "findings": {"a": "fine"}}', "findings.a"),
    ],
)
def test_a_bad_file_is_refused_and_left_alone(path, text, message, update):
    path.write_text(text)
    with pytest.raises(BaselineError, match=message):
        against_baseline(path, "conform", KNOWN, update=update)
    assert path.read_text() == text


@pytest.mark.parametrize(("name", "message"), [(".", "not a regular file"), ("no/gaps.json", "folder does not exist")])
def test_a_path_that_cannot_be_a_file(tmp_path, name, message):
    with pytest.raises(BaselineError, match=message):
        against_baseline(tmp_path / name, "conform", KNOWN)
