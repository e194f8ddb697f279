"""Faults are caught and named, and a correct chip raises no alarm."""

import pytest

from shims import ClassId, conform
from tests.tools.conform.honest import Honest
from tests.tools.conform.planted import PLANTED, Hangs


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_caught_and_named(name):
    chip, part, fault, words = PLANTED[name]
    report = conform(chip(), parts=[part])
    assert not report.ok
    assert [each for each in report.failures if each.fault == fault and words in each.reason], str(report)
    assert f"FAILED {part} ({fault})" in str(report)


def test_a_hang_is_one_cases_failure():
    report = conform(Hangs(), parts=["rms_norm"], max_cases=1, timeout=0.2)
    assert [(each.fault, each.reason) for each in report.failures] == [("timeout", "it did not finish in 0.2 seconds")]


def test_the_cases_after_a_crash_still_run():
    tally = conform(PLANTED["Crashes"][0](), parts=["rms_norm"]).classes["rms_norm"]
    honest = conform(Honest(), parts=["rms_norm"]).classes["rms_norm"]
    assert 0 < tally.failed < tally.kernel == honest.kernel - tally.failed


def test_the_chip_without_faults_passes_every_case():
    report = conform(Honest(), require_kernels=True, mypy=False)
    assert report.ok, str(report)
    assert all(report.rules.values())
    assert report.classes["product"].kernel and report.classes["rotation"].decomposed
    assert set(report.classes["prefill_attention"].refusals) == {"it has no tiles"}


@pytest.mark.parametrize("seed", range(1, 101))
def test_it_raises_no_alarm_at_other_seeds(seed):
    report = conform(Honest(), parts=list(ClassId), seed=seed, max_cases=2, max_elements=4096)
    assert report.ok, str(report)
