import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from shims import ShimsError
from shims.models.sampling import Sampler

LOGITS = np.random.default_rng(0).normal(0, 1.5, 24).astype(np.float32)


def draws(count, logits=LOGITS, **options):
    sample = Sampler(**options)
    return [sample(logits) for _ in range(count)]


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, 0, 1), (0.5, 5, 1), (2.0, 99, 0.7), (1.5, 8, 0.8)])
def test_tokens_come_as_often_as_transformers_says(temperature, top_k, top_p):
    scores = torch.tensor(LOGITS)[None]
    for warp in TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 99), TopPLogitsWarper(top_p):
        scores = warp(None, scores)
    expected = 10_000 * scores.softmax(-1)[0].numpy()
    counts = np.bincount(draws(10_000, temperature=temperature, top_k=top_k, top_p=top_p, seed=1), minlength=24)
    assert np.all(np.abs(counts - expected) <= 5 * np.sqrt(expected))


def test_a_large_vocabulary():
    logits, ids, odds = np.full(70_001, -np.inf, np.float32), [0, 255, 256, 65_536, 70_000], np.arange(1, 6) / 15
    logits[ids] = np.log(odds)
    drawn, counts = np.unique(draws(2000, logits, temperature=1, seed=2), return_counts=True)
    assert drawn.tolist() == ids
    assert np.all(np.abs(counts - 2000 * odds) <= 5 * np.sqrt(2000 * odds))


def test_a_seed_repeats_itself():
    assert draws(30, temperature=1, seed=4) == draws(30, temperature=1, seed=4) != draws(30, temperature=1, seed=5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1e-320}, {"temperature": 9, "top_k": 1}, {"temperature": 9, "top_p": 1e-12}]
)
def test_the_limits_are_greedy(options):
    assert set(draws(20, LOGITS * 1e10, **options)) == {LOGITS.argmax()}


def test_ties_at_a_cut_keep_the_lower_ids():
    assert set(draws(200, np.zeros(8), temperature=1, top_k=3, seed=0)) == {0, 1, 2}
    assert set(draws(200, np.zeros(8), temperature=1, top_p=0.5, seed=0)) == {0, 1, 2, 3}


def test_an_impossible_token_is_never_drawn():
    assert set(draws(200, np.array([-np.inf, 0, -np.inf, 1], np.float32), temperature=1e300, seed=0)) == {1, 3}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[9, np.nan, 1], [0, np.inf], [-np.inf, -np.inf]])
def test_logits_that_are_no_distribution(logits, temperature):
    with pytest.raises(ShimsError, match="the logit of token"):
        Sampler(temperature)(np.array(logits, np.float32))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-0.1, np.nan, np.inf, "hot", None]),
        ("top_k", [-1, 2.5, True]),
        ("top_p", [0, 1.01, np.nan]),
        ("seed", [-1, 0.5]),
    ],
)
def test_bad_settings_are_named(name, values):
    for value in values:
        with pytest.raises(ShimsError, match=name):
            Sampler(**{name: value})
