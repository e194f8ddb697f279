from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from shims import LaneShim, Plan, ReferenceShim, RunError, ShimsError, load
from shims.models.sampling import Sampler
from tests.models.test_architectures import saved

RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(3, 320, length).tolist() for length in (1, 70, 2, 5, 33, 1, 17, 96, 9, *[3] * 10)]
SAMPLING = {"temperature": 1, "top_k": 50, "seed": 7, "end_ids": range(0, 320, 11)}


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny[0], weights="q8_0")


@pytest.fixture
def runs(monkeypatch):
    """The positions of every run of a plan."""
    seen, run = [], Plan.run

    def recording(plan, inputs):
        seen.append(inputs["positions"].tolist())
        return run(plan, inputs)

    monkeypatch.setattr(Plan, "run", recording)
    return seen


@pytest.fixture
def histories(monkeypatch):
    """For each sequence that is begun, the bytes of all the logits that it draws from."""
    seen, begin, draw = {}, Sampler.__init__, Sampler.__call__

    def beginning(sampler, **options):
        seen[sampler] = []
        begin(sampler, **options)

    def drawing(sampler, logits):
        seen[sampler].append(logits.tobytes())
        return draw(sampler, logits)

    monkeypatch.setattr(Sampler, "__init__", beginning)
    monkeypatch.setattr(Sampler, "__call__", drawing)
    return seen


def read(answers):
    return [list(answer) for answer in answers]


@pytest.mark.parametrize("slots", [100, 251, 1900])
def test_a_sequence_is_bit_identical_in_any_company(model, histories, slots):
    decoder = model.decoder(LaneShim(batch=True), context=100, slots=slots)
    alone = [list(decoder.generate_ids(prompt, 20, **SAMPLING)) for prompt in PROMPTS]
    logits = list(histories.values())
    assert len({len(answer) for answer in alone}) > 4, "they end at different times"
    for chosen in range(len(PROMPTS)), [8, 7, 6, 5, 4, 3, 2, 1], [4, 0, 4]:
        histories.clear()
        answers = decoder.generate_ids([PROMPTS[n] for n in chosen], 20, **SAMPLING)
        assert read(answers[::-1])[::-1] == [alone[n] for n in chosen]
        assert list(histories.values()) == [logits[n] for n in chosen]


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3", "qwen3_next"])
def test_so_it_is_with_experts_latent_rows_and_recurrent_state(tmp_path, histories, runs, name):
    saved(tmp_path, name, max_position_embeddings=40)
    model, prompts = load(tmp_path, weights="q8_0"), [PROMPTS[n] for n in (0, 2, 3, 4, 6, 8, 9)]
    decoder = model.decoder(LaneShim(batch=True))
    alone = [list(decoder.generate_ids(prompt)) for prompt in prompts]
    logits = list(histories.values())
    for each in decoder, model.decoder(LaneShim(batch=True), slots=6 * 40):
        histories.clear()
        assert read(each.generate_ids(prompts)) == alone
        assert list(histories.values()) == logits
    assert [1, 2, 5, 33, 17, 9] in runs, "six were decoded together"


@pytest.mark.parametrize("shim", [ReferenceShim, LaneShim])
def test_any_chip_takes_a_batch(model, shim):
    decoder = model.decoder(shim(), context=128)
    assert read(decoder.generate_ids(PROMPTS[:4], 5)) == [list(decoder.generate_ids(ids, 5)) for ids in PROMPTS[:4]]


def test_prompts_are_fed_apart_then_decoded_together_and_wait_for_slots(model, runs):
    decoder = model.decoder(ReferenceShim(), context=10)
    read(decoder.generate_ids([[3, 4], [5], [6, 7, 8]], 3, end_ids=()))
    assert runs == [[0, 1], [0], [2, 1], [3, 2], [0, 1, 2], [3], [4]]
    counted = decoder.statistics
    assert (counted.prompt_tokens, counted.generated_tokens, counted.decode_steps) == (6, 9, 6)
    assert (counted.ended_by, decoder.position) == ("max_tokens", 0)


def test_each_sequence_has_the_whole_context(model, runs):
    decoder = model.decoder(ReferenceShim(), context=4, slots=8)
    assert [len(answer) for answer in read(decoder.generate_ids(np.array([[3, 4], [5, 6]]), end_ids=()))] == [3, 3]
    assert runs[2:] == [[2, 2], [3, 3]]
    assert read(decoder.generate_ids([[3], [4]], 0)) == [[], []]


def test_texts_and_conversations_mix_and_a_conversation_is_one_prompt(model):
    decoder = model.decoder(LaneShim(batch=True))
    prompts = ["sky", [{"role": "user", "content": "air"}, {"role": "user", "content": "light"}]]
    alone = ["".join(decoder.generate(prompt, 9)) for prompt in prompts]
    assert ["".join(answer) for answer in decoder.generate(prompts, 9)] == alone
    assert ["".join(answer) for answer in decoder.generate(prompts[:1], 9)] == alone[:1]


def test_answers_outlive_a_feed_and_may_be_read_from_threads(model):
    decoder = model.decoder(LaneShim(batch=True))
    expected = read(decoder.generate_ids(PROMPTS[:5], 12, **SAMPLING))
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(list, decoder.generate_ids(PROMPTS[:5], 12, **SAMPLING))) == expected
    answers = decoder.generate_ids(PROMPTS[:5], 12, **SAMPLING)
    assert [[token for token in answer if decoder.feed([1]).size] for answer in answers] == expected


def test_a_sequence_that_fails_spares_its_neighbours_and_the_next_in_its_slots(edited):
    file = edited() / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][0] = np.nan
    save_file(tensors, file)
    decoder = load(file.parent, weights="q8_0").decoder(LaneShim(batch=True), context=14)
    before, failing, after = decoder.generate_ids([[3, 4], [0, 0, 0], [5]], 5, end_ids=[0])
    with pytest.raises(RunError, match="is nan"):
        next(failing)
    assert read([before, after]) == [list(decoder.generate_ids(ids, 5, end_ids=[0])) for ids in ([3, 4], [5])]


def test_a_bad_batch_fails_at_the_call(model):
    decoder = model.decoder(ReferenceShim(), context=8, slots=64)
    for prompts, message in ([[3], []], "no tokens"), ([[3], 4], "flat sequence"), ([[3], [4] * 9], "context is full"):
        with pytest.raises(ShimsError, match=message):
            decoder.generate_ids(prompts)
    with pytest.raises(ShimsError, match="a prompt is text"):
        decoder.generate(["sky", {"role": "user", "content": "air"}])
    with pytest.raises(ShimsError, match="slots must be an integer of at least 8, not 7"):
        model.decoder(ReferenceShim(), context=8, slots=7)
