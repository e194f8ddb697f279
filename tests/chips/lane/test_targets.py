"""Every kernel of a decoder, on each instruction set."""

import numpy as np
import pytest

from shims import Knobs, LaneShim, ReferenceShim, Rows, ShimsError, load, plan
from shims.runtime.table import variant
from shims.target import target
from shims.vector.backend import machine, optimized
from tests.support.checkpoints import save_llama

FOREIGN = "avx2" if target("neon").runs_here else "neon"
MULTIPLIES = {
    "avx2": {"two_pass_int8": "vpmaddwd", "int8_act": "vpmaddubsw"},
    "neon": {"two_pass_int8": "smlal", "int8_act": "sdot"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_llama(folder, hidden_size=64, intermediate_size=96, num_attention_heads=2, num_key_value_heads=1, head_dim=32)
    return load(folder, weights="q8_0")


def test_a_model_agrees_with_its_meaning(model, lane):
    def logits(shim):
        decoder = model.decoder(shim, context=32)
        return np.stack([decoder.feed(np.arange(21)), decoder.feed([5]), decoder.feed([9])])

    expected = logits(ReferenceShim())
    # Two words and an f32 cache keep about 14 bits of each row's largest value.
    assert np.abs(logits(lane(cache_precision="f32")) - expected).max() < 2.0**-10 * np.abs(expected).max()


@pytest.mark.parametrize("activations", ["two_pass_int8", "int8_act"])
def test_the_instruction_set_that_this_machine_lacks_compiles(model, activations):
    p = plan(model.graph(Rows(2, 16), context=32), LaneShim(Knobs(isa=FOREIGN, activations=activations)))
    assert p.chip.startswith(f"cpu-lane:{FOREIGN}:")
    launches = {launch.name: launch for step in p.schedule.steps for launch in step.launches}
    for name, launch in launches.items():
        code = machine(target(FOREIGN)).emit_assembly(optimized(*variant(launch), "entry"))
        assert (MULTIPLIES[FOREIGN][activations] in code) == ("q8_0" in name), name
    with pytest.raises(ShimsError, match=f"cannot run {FOREIGN} code"):
        p.load()
