"""The commands, for a GPU that is not there."""

import json
from pathlib import Path

import pytest

from shims.chips.lane.cuda.link import CudaLink


@pytest.fixture
def wide_llama(project):
    """One layer, with tables that are too large for 12 GiB in f16."""
    config = json.loads((Path(__file__).parents[1] / "data" / "llama_8b.json").read_text())
    (project / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "vocab_size": 1 << 20}))
    return project / "config.json"


def test_plan_refuses_what_is_too_large_with_both_sizes_and_asks_no_device(shims, wide_llama, monkeypatch):
    monkeypatch.setattr(CudaLink, "device", lambda self: pytest.fail("a device was opened"))
    words = "plan", wide_llama, "--chip", "cuda", "--weights", "f16", "--rows", 1
    status, out, err = shims(*words)
    assert status and "launches" in out
    assert "it needs 17,6" in err and "cuda-lane:rtx3060:TwoPassInt8 has 12,884,901,888" in err
    assert shims(*words, "--knob", "chip=rtx4090").status == 0


def test_a_knobs_own_objection_is_given_as_it_is(shims):
    status, _, err = shims("plan", "mine:doubled", "--knob", "threads=true")
    assert status and "the knob threads cannot be 'true'" in err and "Value error" not in err
