"""A recurrent state cannot be rewound. The decoder must still give what it would with a cache."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from shims import Knobs, LaneShim, Plan, ReferenceShim, load
from shims.tools.check import check
from tests.models.oracle import relative_error
from tests.models.test_architectures import saved
from tests.models.test_llama import F32_ERROR, assert_agrees

TOKENS = np.random.default_rng(0).integers(3, 320, 30).tolist()
SAMPLING = {"temperature": 1, "seed": 3, "end_ids": ()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_5")
    saved(folder, "qwen3_5_text")
    return load(folder)


@pytest.fixture
def decoder(model):
    return model.decoder(ReferenceShim(), context=32, slots=64)


def interrupt_after_a_run(monkeypatch):
    run = Plan.run

    def interrupted(plan, inputs):
        run(plan, inputs)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Plan, "run", interrupted)


def test_an_interrupted_feed_leaves_no_trace(decoder, monkeypatch):
    wanted = decoder.feed(TOKENS)
    decoder.reset()
    decoder.feed(TOKENS[:20])
    for _ in range(2):  # the second time, while the earlier tokens are fed again
        interrupt_after_a_run(monkeypatch)
        with pytest.raises(KeyboardInterrupt):
            decoder.feed([5, 6])
        assert decoder.position == 20
    assert relative_error(wanted, decoder.feed(TOKENS[20:])) < F32_ERROR


def test_a_feed_continues_an_interrupted_generation(decoder, monkeypatch):
    answer = decoder.generate_ids(TOKENS[:9], **SAMPLING)
    first, _ = next(answer), next(answer)
    interrupt_after_a_run(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        next(answer)
    got = decoder.feed([7])
    decoder.reset()
    assert relative_error(decoder.feed([*TOKENS[:9], first, 7]), got) < F32_ERROR


def test_a_batch_outlives_an_interruption_and_a_feed(decoder, monkeypatch):
    prompts = [TOKENS[:9], TOKENS[9:12]]
    wanted = list(decoder.generate_ids(prompts[1], 12, **SAMPLING))
    lost, answer = decoder.generate_ids(prompts, 12, **SAMPLING)
    got = [next(answer), next(answer)]
    decoder.feed(TOKENS)
    got += [next(answer), next(answer)]
    interrupt_after_a_run(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        list(lost)
    assert [*got, *answer] == wanted


@pytest.mark.parametrize("kept", ["f32", "bf16"])
def test_sequences_take_turns_at_the_states(model, kept):
    decoder = model.decoder(LaneShim(Knobs(recurrent_state=kept), batch=True), context=32, slots=3 * 32 + 5)
    prompts = [TOKENS[:length] for length in (1, 29, 2, 7, 26, 3)]
    alone = [list(decoder.generate_ids(prompt, 9, **SAMPLING)) for prompt in prompts]
    assert list(map(list, decoder.generate_ids(prompts, 9, **SAMPLING))) == alone
    states = [state for state in decoder.plans["narrow"].graph.states if state.role == "recurrent"]
    assert {(state.type.dtype, state.type.shape[0]) for state in states} == {(kept, 3)}


def test_a_drafting_head_is_left_out(tmp_path):
    oracle = saved(tmp_path, "qwen3_5_text")
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"mtp.norm.weight": np.ones(64, np.float32)}, file)
    assert_agrees(load(tmp_path).decoder(ReferenceShim(), context=47), oracle)


def test_a_bf16_state_is_within_the_contract(model):
    report = check(model, LaneShim(Knobs(recurrent_state="bf16")), tokens=20, context=32)
    assert report.ok, report
