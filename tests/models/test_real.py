"""Real weights against transformers in f32. Set SHIMS_TEST_MODELS to compare other hub ids or folders."""

import os

import numpy as np
import pytest
import torch
import transformers

from shims import Knobs, LaneShim, load
from shims.models.workload import sample_text
from tests.models.oracle import logits_of, mean_kl, relative_error


@pytest.mark.parametrize("name", os.environ.get("SHIMS_TEST_MODELS", "openai-community/gpt2").split())
def test_logits(name):
    model = load(name)
    tokens = model.tokenizer.encode(sample_text())[:72]
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), tokens)
    decoder = model.decoder(LaneShim(Knobs(activations="dequant", cache_precision="f32")), context=72)
    got = np.vstack([decoder.feed(tokens[:64], all_logits=True), *(decoder.feed([token]) for token in tokens[64:])])
    print(f"\n{name}: relative error {relative_error(expected, got):.2g}, mean KL {mean_kl(expected, got):.2g}")
    assert relative_error(expected, got) <= 1e-4
    assert not any(launch.emulated for plan in decoder.plans.values() for launch in plan.launches)
