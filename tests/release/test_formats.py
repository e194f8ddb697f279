"""The files that a release wrote are still read, and those written today still hold all that they held."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
from shims_simulator.build import executable

import shims
from shims.tools.conform.casefile import load as load_case
from tests.release import project, record

REPORT_CLASSES = {
    "check": shims.CheckReport,
    "conform": shims.ConformReport,
    "profile": shims.ProfileReport,
    "tune": shims.TuneReport,
    "why": shims.WhyReport,
}


def read(path):
    return json.loads(Path(path).read_text("utf-8"))


def leaves(held, path="", numbered=False):
    """Each value in a JSON document that holds no other, with its path."""
    if isinstance(held, dict):
        for key, item in held.items():
            yield from leaves(item, f"{path}.{key}", numbered)
    elif isinstance(held, list):
        for number, item in enumerate(held):
            yield from leaves(item, f"{path}[{number if numbered else ''}]", numbered)
    else:
        yield path, held


def lost_fields(old, new):
    """The fields that have gone, or that hold another type. A null may become anything."""

    def kind(value):
        return "number" if type(value) in (int, float) else type(value).__name__

    def kept(path, value):
        if value is None:
            return any(f"{other}.".startswith((f"{path}.", f"{path}[")) for other, _ in today)
        return (path, kind(value)) in today

    today = {(path, kind(value)) for path, value in leaves(new)}
    return sorted({path for path, value in leaves(old) if not kept(path, value)})


def test_a_lost_field_is_found():
    old = {"a": [{"b": 1, "c": "x"}], "d": None, "e": None, "f": 1}
    new = {"a": [{"b": 0.5, "more": 1}], "d": {"g": 1}, "f": "1"}
    assert lost_fields(old, new) == [".a[].c", ".e", ".f"]


@pytest.mark.parametrize("name", project.REPORTS)
def test_a_report_keeps_its_version_and_its_fields(release, folder, name):
    stored, today = read(release / "reports" / f"{name}.json"), project.report(project.REPORTS[name])
    assert today["version"] == stored["version"]
    assert lost_fields(stored, today) == []
    if name == "profile":
        assert lost_fields(read(release / "reports/trace.json"), read("trace.json")) == []


@pytest.mark.parametrize("name", REPORT_CLASSES)
def test_a_stored_report_is_read_back_whole(release, name):
    """Computed fields such as `ok` are ignored on the way in, and must come out the same."""
    path = release / "reports" / f"{name}.json"
    again = json.loads(REPORT_CLASSES[name].model_validate_json(path.read_bytes(), extra="ignore").to_json())
    assert set(leaves(read(path), numbered=True)) - set(leaves(again, numbered=True)) == set()


@pytest.mark.parametrize("name", project.BASELINES)
def test_a_baseline_still_names_the_same_findings(release, folder, name):
    stored = release / "baselines" / f"{name}.json"
    shutil.copy(stored, folder)
    comparison = project.report(project.REPORTS[name])["baseline"]
    assert (comparison["written"], comparison["regressions"], comparison["absent"]) == (False, [], [])
    known = read(release / "reports" / f"{name}.json")["baseline"]["known"]
    assert comparison["known"][: len(known)] == known  # newer cases that show the same gaps follow
    assert (folder / stored.name).read_bytes() == stored.read_bytes()


@pytest.mark.parametrize("suffix", ["toml", "json"])
@pytest.mark.parametrize("chip", ["lane", "cuda", "cube"])
def test_a_file_of_knobs_sets_the_same_knobs(release, folder, chip, suffix):
    values = tomllib.loads((release / "knobs" / f"{chip}.toml").read_text("utf-8"))
    del values["version"]
    knobs = {"lane": shims.Knobs, "cuda": shims.CudaKnobs, "cube": shims.CubeKnobs}[chip](**values)
    assert values.items() <= knobs.model_dump(mode="json").items()

    shutil.copy(release / "knobs" / f"{chip}.{suffix}", folder)
    report = project.report(f"plan mine:attend --chip {chip} --knobs {chip}.{suffix}")
    shim = shims.CubeShim(knobs) if chip == "cube" else shims.LaneShim(knobs)
    assert (report["chip"], report["held"]) == (shim.name(), values.get("held", []))
    assert report["chip"] != project.report(f"plan mine:attend --chip {chip}")["chip"]


def test_an_op_in_yaml_runs(release, folder):
    (extremes,) = shims.load_ops(release / "ops/structured.yaml").values()
    b = shims.GraphBuilder()
    least, most = extremes(b.input("x", (1, 3)))
    outputs = shims.plan(b.build({"least": least, "most": most}), shims.LaneShim()).run({"x": [[3, 1, 2]]})
    assert (outputs["least"].tolist(), outputs["most"].tolist()) == ([1], [3])


def test_saved_cases_replay(cases):
    report = shims.conform(shims.ReferenceShim(), replay=cases)
    assert report.ok, str(report)
    assert sum(tally.accepted for tally in report.classes.values()) == len(cases)


def test_saved_cases_mean_what_they_meant(cases):
    for path in cases:
        case = load_case(path)
        outputs = case.graph.outputs
        with np.load(path) as stored:
            assert {f"expected.{key}" for key in outputs} == {key for key in stored if key.startswith("expected.")}
            for key, values in zip(outputs, case.meaning(list(outputs.values())), strict=True):
                np.testing.assert_allclose(values, stored[f"expected.{key}"], 1e-9, 1e-12, err_msg=path.name)


@pytest.fixture
def old_entries(release, folder):
    """The files of the release's cache, which is now the cache in use."""
    return sorted(shutil.copytree(release / "cache", folder / "cache").glob("*/*"))


def test_an_old_cache_is_listed_and_cleared(old_entries):
    report = project.report("cache")
    for shelf in "kernels", "weights":
        sizes = [entry.stat().st_size for entry in old_entries if entry.parent.name == shelf]
        assert (report[shelf]["count"], report[shelf]["nbytes"]) == (len(sizes), sum(sizes))
    project.report("cache clear")
    assert [entry for entry in old_entries if entry.exists()] == []


def test_an_old_cache_is_trimmed(old_entries, monkeypatch):
    (weights,) = (entry for entry in old_entries if entry.parent.name == "weights")
    os.utime(weights, (0, 0))
    monkeypatch.setenv("SHIMS_CACHE_LIMIT", str(sum(entry.stat().st_size for entry in old_entries) - 1))
    project.report("warm mine:attend --chip mine:Paper")
    assert [entry for entry in old_entries if not entry.exists()] == [weights]


def test_an_old_entry_is_never_taken_for_a_new_one(release, folder):
    """Not even under the new one's name. The run is in a new process, which has no kernel in memory."""
    weight = project.save_model(folder / "model", seed=1)["model.embed_tokens.weight"]
    project.report(project.WARM)
    for shelf in "kernels", "weights":
        entries = list((folder / "cache" / shelf).iterdir())
        assert entries
        for entry in entries:
            shutil.copy(min((release / "cache" / shelf).iterdir()), entry)
    np.savez("x.npz", x=(x := np.arange(64.0).reshape(2, 32)))
    command = "run", "mine:head", "--chip", "released_chip:Chip", "--inputs", "x.npz", "--output", "y.npz"
    done = project.python("-m", "shims", *command)
    assert done.returncode == 0, done.stderr
    with np.load("y.npz") as outputs:
        np.testing.assert_array_equal(outputs["y"], x @ weight.T)


def test_the_simulator_gives_the_same_bytes_for_the_same_requests(release):
    with executable() as simulator, (release / "wire/requests.bin").open("rb") as requests:
        done = subprocess.run([simulator, str(1 << 20)], stdin=requests, capture_output=True, check=True, timeout=60)
    assert done.stdout == (release / "wire/replies.bin").read_bytes()


def test_the_next_release_can_be_recorded(tmp_path):
    record.wire(tmp_path)
    assert (tmp_path / "wire/replies.bin").stat().st_size > 1000


def test_conformance_draws_the_cases_that_baselines_name(release):
    """Newer cases take their share of a sample, and move none of the others."""
    today = record.sampled_names()
    for part, names in read(release / "case-names.json").items():
        assert len(set(names) & set(today[part])) >= len(set(names)) // 2, part
