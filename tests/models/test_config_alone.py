"""Planning from a config.json with no weights."""

import json
import shutil

import pytest

from shims import LaneShim, ReferenceShim, ShimsError, load, plan
from shims.tools.why import why
from tests.support.architectures import ARCHITECTURES
from tests.support.checkpoints import save_llama

HUGE = {
    "model_type": "llama",
    "vocab_size": 1 << 17,
    "hidden_size": 1 << 20,
    "intermediate_size": 1 << 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 1 << 13,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
HUGE_MATRICES = 2 * 2**37 + 2 * (2 * 2**40 + 2 * 2**30 + 3 * 2**42)


@pytest.fixture
def huge(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(HUGE))
    return tmp_path


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_plan_is_that_of_the_whole_checkpoint(tmp_path, name):
    save_llama(tmp_path / "whole", model_type=name, **ARCHITECTURES[name])
    alone = shutil.copy(tmp_path / "whole" / "config.json", tmp_path / "alone.json")
    whole, assumed = (plan(load(each, "q8_0").graph(), LaneShim()) for each in (tmp_path / "whole", alone))
    assert (assumed.explain(), assumed.memory) == (whole.explain(), whole.memory)


@pytest.mark.parametrize(("format", "bits"), [(None, 16), ("q8_0", 8.5), ("q4_k", 4.5)])
def test_the_plan_states_the_memory(huge, format, bits):
    memory = plan(load(huge, format).graph(context=64), LaneShim()).memory
    assert memory.weights == pytest.approx(HUGE_MATRICES * bits / 8, rel=0.03)
    assert memory.state == 2 * 2 * 64 * 8 * 128 * 2


def test_why_builds_every_kernel_and_blames_the_memory(huge):
    report = why(load(huge / "config.json", "q8_0"), LaneShim(), context=64)
    assert report.cases and not report.gaps and not report.ok
    assert all("bytes of memory" in scenario.error for scenario in report.scenarios)


def test_what_cannot_fit_is_refused_before_anything_is_read(huge):
    with pytest.raises(ShimsError, match=r"the plan needs [\d,]{18} bytes of memory, but cpu-lane"):
        plan(load(huge).graph(), LaneShim()).load()


def test_it_cannot_be_run(tiny):
    model = load(tiny[0] / "config.json")
    with pytest.raises(ShimsError, match=r"can be planned .*but not run"):
        model.decoder(LaneShim())
    with pytest.raises(ShimsError, match=r"can be planned .*but not run"):
        plan(model.graph(), ReferenceShim()).run({"tokens": [0], "positions": [0], "slots": [0]})


def test_endless_layers_are_refused(huge, monkeypatch):
    monkeypatch.setattr("shims.models.weights.MOST_ASSUMED", 100)
    (huge / "config.json").write_text(json.dumps(HUGE | {"num_hidden_layers": 10**9}))
    with pytest.raises(ShimsError, match="more than 100 tensors"):
        load(huge)
