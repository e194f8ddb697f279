"""Plans that a refactor must leave unchanged. They compile nothing."""

import pytest

from shims import Knobs, LaneShim, load
from tests.support.checkpoints import save_llama


@pytest.mark.parametrize("width", ["narrow", "wide"])
def test_a_tiny_llama_on_the_lane(tmp_path, golden, width):
    save_llama(tmp_path, num_hidden_layers=5, num_attention_heads=4, head_dim=32)
    decoder = load(tmp_path, weights="q8_0").decoder(LaneShim(Knobs(isa="portable", threads=2)))
    golden(f"llama_{width}", decoder.plans[width].explain())
