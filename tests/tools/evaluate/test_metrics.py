"""The streaming metrics, against scikit-learn and SciPy on all the data at once."""

import math

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import top_k_accuracy_score
from sklearn.metrics.pairwise import paired_cosine_distances

from shims import ShimsError
from shims.tools.evaluate.means import RunningMean
from shims.tools.evaluate.metrics import Scorer


def scored(got, wanted, labels=None, **options):
    scorer = Scorer(**options)
    scorer.add({"y": np.asarray(got)}, {"y": np.asarray(wanted)}, labels=labels)
    return scorer.scores()


def test_streamed_figures_are_those_of_all_the_data():
    random = np.random.default_rng(0)
    wanted = random.standard_normal((12, 8, 10))
    got = wanted + 0.3 * random.standard_normal(wanted.shape)
    labels = (wanted + random.standard_normal(wanted.shape)).argmax(-1)
    scorer = Scorer(lambda outputs, baseline, sample: outputs["y"][:, 0] * sample["scale"])
    for ours, theirs, own in zip(got, wanted, labels, strict=True):
        scorer.add({"y": ours}, {"y": theirs}, {"scale": 2}, own)
    scores = scorer.scores()

    cosines = 1 - paired_cosine_distances(got.reshape(12, -1), wanted.reshape(12, -1))
    assert scores.samples == 12
    assert scores.sqnr == pytest.approx(20 * np.log10(np.linalg.norm(wanted) / np.linalg.norm(got - wanted)))
    assert (scores.cosine, scores.outputs["y"].least_cosine) == pytest.approx((cosines.mean(), cosines.min()))
    for k, score in (1, scores.top1), (5, scores.top5):
        for mean, logits in (score.chip, got), (score.baseline, wanted):
            assert mean.value == pytest.approx(top_k_accuracy_score(labels.ravel(), logits.reshape(-1, 10), k=k))
    change = 2 * (got - wanted)[..., 0].ravel()
    assert (scores.metric.change.value, scores.metric.change.error) == pytest.approx((change.mean(), stats.sem(change)))


def test_the_standard_error_of_groups_covers_the_truth_where_that_of_single_values_does_not():
    random, covered = np.random.default_rng(0), {"groups": 0, "values": 0}
    for _ in range(300):
        groups = [random.standard_normal() + random.standard_normal(size) for size in random.integers(20, 60, 30)]
        running = RunningMean()
        for group in groups:
            running.add(group.sum(), group.size)
        mean, values = running.mean(), np.concatenate(groups)
        covered["groups"] += abs(mean.value) < 2 * mean.error
        covered["values"] += abs(mean.value) < 2 * stats.sem(values)
    assert 0.9 < covered["groups"] / 300 < 0.99
    assert covered["values"] / 300 < 0.5


def test_a_tiny_last_group_does_not_shrink_the_standard_error():
    variances = []
    for values in np.random.default_rng(0).standard_normal((2000, 101)):
        running = RunningMean()
        running.add(values[:100].sum(), 100)
        running.add(values[100])
        variances.append(running.mean().error ** 2)
    assert np.mean(variances) == pytest.approx(1 / 101, rel=0.1)


def test_one_group_has_no_standard_error():
    running = RunningMean()
    running.add(6.0, 3)
    assert (running.mean().value, running.mean().error) == (2, None)


def test_nan_never_becomes_a_plausible_number():
    scores = scored([[np.nan, 0.0], [1, 0]], [[1.0, 0], [1, 0]], labels=[0, 0])
    assert np.isnan([scores.sqnr, scores.cosine]).all()
    assert (scores.outputs["y"].not_finite, scores.top1.chip.value, scores.top5) == (1, 0.5, None)
    assert math.isnan(scored([np.nan], [np.nan]).sqnr)
    masked = scored([1.1, -np.inf], [1, -np.inf])
    assert (masked.sqnr, masked.outputs["y"].left_out) == (pytest.approx(20), 1)


def test_zeros_and_ties():
    assert (scored([0, 0], [0, 0]).sqnr, scored([0, 0], [0, 0]).cosine) == (math.inf, 1)
    assert (scored([0, 0], [3, 4]).sqnr, scored([0, 0], [3, 4]).cosine) == (0, 0)
    assert scored([3, 4], [0, 0]).sqnr == -math.inf
    flat = scored(np.zeros((10, 10)), np.eye(10), labels=np.arange(10))
    assert (flat.top1.chip.value, flat.top5.chip.value, flat.top1.baseline.value) == (0.1, 0.5, 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": [0, 3]}, "the label 3 is not among the classes of 'y', 0 to 2"),
        ({"labels": [0.5, 1]}, "integer indices"),
        ({"labels": [0, 1, 2]}, "do not give a class for each row"),
        ({"labels": [0, 1], "output": "z"}, "output 'z'"),
        ({"metric": "cosine"}, "a metric is a function"),
        ({"metric": lambda outputs: 0}, r"called as metric\(outputs, baseline, sample\): TypeError"),
        ({"metric": lambda outputs, baseline, sample: None}, "a number or an array of numbers, not None"),
    ],
)
def test_bad_labels_and_metrics_are_named(options, cause):
    with pytest.raises(ShimsError, match=cause):
        scored(np.ones((2, 3)), np.ones((2, 3)), **options)
