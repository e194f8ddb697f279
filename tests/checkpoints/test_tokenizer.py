import itertools
import json

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

from numerics import ShimsError
from shims.checkpoints import CheckpointError, open_checkpoint, sandbox
from tests.checkpoints.raw_gguf import LLAMA, gguf_bytes
from tests.checkpoints.vocabularies import SMOLLM, TEXTS, copy_tokenizer, sentencepiece
from tests.support.checkpoints import CORPUS, save_llama, save_tokenizer, write_gguf

CONVERSATION = [
    {"role": "user", "content": "Is 2 < 3, señor?"},
    {"role": "assistant", "content": " Yes. "},
    {"role": "user", "content": "Why?"},
]


def both_sources(folder):
    path, _ = write_gguf(folder, folder / "model.gguf")
    return open_checkpoint(folder).tokenizer, open_checkpoint(path).tokenizer


def vocabulary(model, tokens, **keys):
    keys |= {"model": model, "tokens": tokens}
    return LLAMA | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.fixture(scope="module", params=itertools.product(["byte-level", "sentencepiece"], ["folder", "gguf"]), ids=str)
def tokenizer(request, tmp_path_factory):
    family, source = request.param
    folder = tmp_path_factory.mktemp("tokenizer")
    save_llama(folder, tokenizer=family == "byte-level")
    if family == "byte-level":
        return both_sources(folder)[source == "gguf"]
    original, keys = sentencepiece()
    original.save(str(folder / "tokenizer.json"))
    (folder / "model.gguf").write_bytes(gguf_bytes(keys))
    return open_checkpoint(folder / "model.gguf" if source == "gguf" else folder).tokenizer


@pytest.mark.parametrize("repo", [SMOLLM, "openai-community/gpt2"])
def test_real_vocabularies_give_the_ids_that_transformers_gives(tmp_path, repo):
    save_llama(tmp_path, vocab_size=50304, hidden_size=16, num_hidden_layers=1)
    copy_tokenizer(repo, tmp_path)
    original = transformers.TokenizersBackend.from_pretrained(tmp_path)
    for ours in both_sources(tmp_path):
        for text in [*TEXTS, "a<|endoftext|> b"]:
            assert ours.encode(text) == original.encode(text)
        assert ours.has_chat_template == (repo == SMOLLM)
        if ours.has_chat_template:
            expected = original.apply_chat_template(CONVERSATION, add_generation_prompt=True, return_dict=False)
            assert ours.chat(CONVERSATION) == expected


def test_sentencepiece_scores_give_the_ids_that_its_merges_give(open_gguf):
    original, keys = sentencepiece()
    ours = open_gguf(keys).tokenizer
    for text in [*TEXTS, "a</s>b <s> c"]:
        assert ours.encode(text) == original.encode(text).ids


def test_sentencepiece_grows_a_run_of_equal_scores_from_the_left(open_gguf):
    tokens = ["<unk>", "<s>", "</s>", "▁", "▁▁", "▁▁▁", "▁▁▁▁"]
    ours = open_gguf(vocabulary("llama", tokens, add_space_prefix=False, add_bos_token=False)).tokenizer
    assert [tokens[id] for id in ours.encode(" " * 7)] == ["▁▁▁▁", "▁▁▁"]
    assert ours.decode(ours.encode(" " * 7)) == " " * 7


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [
        ("gpt-2", "a 11111", ["a", "Ġ11111"]),
        ("smollm", "a 111", ["a", "Ġ", "1", "1", "1"]),
        ("default", "a 11111", ["a", "Ġ", "111", "11"]),
        ("llama-bpe", "a 11111", ["a", "Ġ", "111", "11"]),
        ("qwen2", "a 111", ["a", "Ġ", "1", "1", "1"]),
        ("gpt-2", ".a'S.\n", [".", "a", "'", "S", ".", "Ċ"]),
        ("llama-bpe", ".a'S.\n", [".a", "'S", ".Ċ"]),
        ("qwen2", "e\u0301", ["Ã©"]),
        ("llama-bpe", "aaa", ["aaa"]),
        ("qwen2", "aaa", ["a", "a", "a"]),
        ("qwen35", ".a'S 11", [".a", "'S", "Ġ", "1", "1"]),
        ("tekken", "aaaS 11", ["aaa", "S", "Ġ", "1", "1"]),
        ("pixtral", "aaaS 11", ["aaa", "S", "Ġ", "1", "1"]),
        ("deepseek-llm", ".a'S.\n", [".", "a", "'", "S", ".", "Ċ"]),
        ("deepseek-v3", ".a 11111.\n", [".a", "Ġ", "111", "11", ".Ċ"]),
    ],
)
def test_each_family_cuts_words_in_its_own_way(open_gguf, pre, text, words):
    merges = ["1 1", "11 1", "11 111", "Ġ 11111", ". a", "' S", ". Ċ", "Ã ©"]
    tokens = [*"a1Ġ.'SĊÃ©", "aaa", *(merge.replace(" ", "") for merge in merges)]
    ours = open_gguf(vocabulary("gpt2", tokens, merges=merges, pre=pre)).tokenizer
    assert [tokens[id] for id in ours.encode(text)] == words


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "novel"}, "unknown tokenizer.ggml.pre 'novel'.*Valid: default, gpt-2"),
        ({"model": "bert"}, "unknown tokenizer.ggml.model 'bert'.*Valid: gpt2, llama"),
        ({"merges": ["a b"]}, "joins 'a' and 'b'"),
        ({"merges": None}, "merges is missing"),
        ({"normalizer.novel": True}, "normalizer.novel = True may change the result"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces = True may change the result"),
        ({"metaspace.prepend_scheme": "first"}, "prepend_scheme = 'first' may change the result"),
        ({"model": "llama", "metaspace.prepend_scheme": "last", "tokens": [*"abc"]}, "unknown .*prepend_scheme 'last'"),
        ({"token_type": [1]}, "1 entries for 2 tokens"),
        ({"bos_token_id": 2}, "bos_token_id is 2, which is outside"),
    ],
)
def test_a_bad_vocabulary_is_refused_only_when_it_is_needed(open_gguf, keys, cause):
    checkpoint = open_gguf(vocabulary(**{"model": "gpt2", "tokens": ["a", "b"], "merges": []} | keys))
    with pytest.raises(CheckpointError, match=rf"model\.gguf: .*{cause}"):
        checkpoint.tokenizer.encode("a")


def test_every_end_of_text_id_counts(open_gguf):
    keys = vocabulary("gpt2", [*"abcd"], bos_token_id=0, eos_token_id=1, eot_token_id=2, eom_token_id=3)
    assert open_gguf(keys).end_ids == {1, 2, 3}


def test_gemmas_end_of_turn_counts_unlisted(open_gguf):
    assert open_gguf(vocabulary("gpt2", ["a", "<eos>", "<end_of_turn>"], eos_token_id=1)).end_ids == {1, 2}


@pytest.mark.parametrize(
    ("tokens", "kinds", "ends"),
    [
        (["<|endoftext|>", "<|im_start|>", "<|im_end|>"], [3, 3, 3], {0, 2}),
        (["<eos>", "</s>", "<|eot_id|>"], [3, 4, 1], {0, 2}),
        (["<|return|>", "<|end|>", "<|call|>"], [3, 3, 3], {0, 2}),
    ],
)
def test_ends_are_known_by_their_text(open_gguf, tokens, kinds, ends):
    assert open_gguf(vocabulary("gpt2", tokens, token_type=kinds, eos_token_id=0)).end_ids == ends


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_two_ids_that_are_spelled_alike_both_decode(open_gguf, model):
    tokens, kinds = ["<unk>", "<s>", "</s>", "a", "b", "a", "<c>", "<c>"], [2, 3, 3, 1, 1, 1, 3, 1]
    ours = open_gguf(vocabulary(model, tokens, merges=[], token_type=kinds, add_bos_token=False)).tokenizer
    assert ours.decode([3, 4, 5, 3, 6, 7]) == "abaa<c>"
    assert ours.encode("<c>") == [6]


@pytest.mark.parametrize(
    ("key", "steps"),
    [
        ("nfc", [normalizers.NFC()]),
        ("lowercase", [normalizers.Lowercase()]),
        ("strip_accents", [normalizers.NFD(), normalizers.StripAccents()]),
    ],
)
def test_a_stated_normalizer_is_applied(open_gguf, key, steps):
    original, keys = sentencepiece()
    text = "The De\u0301jà Vu"
    plain = original.encode(text).ids
    original.normalizer = normalizers.Sequence([*steps, original.normalizer])
    ours = open_gguf(keys | {f"tokenizer.ggml.normalizer.{key}": True}).tokenizer
    assert ours.encode(text) == original.encode(text).ids != plain


@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_a_stated_prepend_scheme_is_applied(open_gguf, scheme):
    original, keys = sentencepiece()
    original.normalizer = normalizers.Sequence([])
    original.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    ours = open_gguf(keys | {"tokenizer.ggml.metaspace.prepend_scheme": scheme}).tokenizer
    for text in [*TEXTS[:20], "a</s>b <s> c", "<s>the"]:
        assert ours.encode(text) == original.encode(text).ids


def test_a_long_text_is_refused_by_its_start_only_if_it_cannot_fit(tokenizer):
    ids = tokenizer.encode(text := CORPUS * 300)
    assert tokenizer.encode(text, context=len(ids)) == ids
    with pytest.raises(ShimsError, match=r"the first 65,536 of the prompt's 10,000,000 characters .* in 256"):
        tokenizer.encode("the sky a " * 1_000_000, context=256)


def test_markers_are_whole_tokens_and_only_control_tokens_are_hidden(open_gguf):
    keys = vocabulary("gpt2", ["<end>", "<é tag>", "<c>"], merges=[], token_type=[1, 4, 3], eos_token_id=0)
    ours = open_gguf(keys).tokenizer
    assert ours.encode("<c><é tag><end>") == [2, 1, 0]
    assert ours.decode([2, 1, 0]) == "<é tag>"


def test_text_comes_back_whole_wherever_the_prompt_ends(tokenizer):
    for text in TEXTS[:40]:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(np.array(ids, np.int32)) == text
        for cut in range(len(ids) + 1):
            before = tokenizer.decode(ids[:cut]).rstrip("\ufffd")
            assert before + "".join(tokenizer.stream(ids[cut:], after=ids[:cut])) == text


def test_a_character_is_streamed_as_soon_as_it_is_whole(tokenizer):
    ids = tokenizer.encode("🦙🦙 the")
    waiting = iter(ids)
    assert next(tokenizer.stream(waiting)) == "🦙"
    assert list(waiting) == ids[len(tokenizer.encode("🦙")) :]


def test_broken_characters_are_marked_and_spoil_nothing_else(tokenizer):
    llama = tokenizer.encode("🦙")[-4:]
    assert list(tokenizer.stream([*llama[:2], *llama, llama[0]])) == ["\ufffd", "🦙", "\ufffd"]


def test_ids_beyond_the_vocabulary(tokenizer):
    assert tokenizer.decode([100_000]) == ""
    with pytest.raises(ShimsError, match="-1 is not a token id"):
        tokenizer.decode([-1])


def test_a_lone_surrogate_is_refused(tokenizer):
    with pytest.raises(ShimsError, match=r"lone surrogate U\+DCE9 at index 3"):
        tokenizer.encode("caf\udce9")


def open_with_bos(folder):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    backend.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("add_bos_token", [False, True])
def test_where_add_bos_token_and_tokenizer_json_disagree(tmp_path, add_bos_token):
    save_llama(tmp_path)
    save_tokenizer(tmp_path, add_bos_token=add_bos_token)
    if not add_bos_token:
        open_with_bos(tmp_path)
    expected = transformers.TokenizersBackend.from_pretrained(tmp_path).encode("sky")
    assert open_checkpoint(tmp_path).tokenizer.encode("sky") == expected


def test_the_begin_token_comes_once(tmp_path):
    save_llama(tmp_path)
    save_tokenizer(tmp_path, chat_template="{{ bos_token }}{{ messages[0].content }}")
    open_with_bos(tmp_path)
    for ours in both_sources(tmp_path):
        ids = ours.encode("sky")
        assert (ids[0], ids.count(1)) == (1, 1)
        assert ours.chat([{"role": "user", "content": "sky"}]) == ids


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    save_llama(tmp_path)
    original, _ = sentencepiece()
    expected = original.encode(CORPUS).ids
    original.enable_truncation(8)
    original.enable_padding(length=1000)
    original.save(str(tmp_path / "tokenizer.json"))
    assert open_checkpoint(tmp_path).tokenizer.encode(CORPUS) == expected


TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
        {{ message | tojson(indent=1) }}
    {% endif %}
{% endfor %}
{{ tools is none }} {{ strftime_now('%Y') | length }} {{ unheard_of }}
{% if add_generation_prompt %}reply:{% endif %}
"""


@pytest.mark.parametrize("kept", ["inline", "named", "separate"])
def test_templates_render_as_in_transformers(tmp_path, kept):
    save_llama(tmp_path)
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    save_tokenizer(tmp_path, chat_template={"inline": TEMPLATE, "named": named, "separate": "no"}[kept])
    if kept == "separate":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    original = transformers.TokenizersBackend.from_pretrained(tmp_path)
    expected = original.apply_chat_template(CONVERSATION, add_generation_prompt=True, return_dict=False)
    assert open_checkpoint(tmp_path).tokenizer.chat(CONVERSATION) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{% for %}", "the chat template failed: Expected an expression"),
        ("{{ raise_exception('roles must alternate') }}", "the chat template failed: roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "limit of 0.2 seconds"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "0.2 seconds"),
        ("{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "longer than"),
        ("{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}", "longer than"),
        ("{% for _ in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "longer than the limit of 10,000"),
        ("{{ 'a' * 10 ** 12 }}", "longer than the limit"),
        ("{{ 9 ** (9 ** 9) }}", "an integer over the limit"),
    ],
)
def test_template_failures_are_our_errors(tmp_path, monkeypatch, template, cause):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(sandbox, "MAX_LENGTH", 10_000)
    save_llama(tmp_path)
    save_tokenizer(tmp_path, chat_template=template)
    with pytest.raises(CheckpointError, match=rf"\.json: .*{cause}"):
        open_checkpoint(tmp_path).tokenizer.chat(CONVERSATION)


def test_a_panic_in_the_library_is_our_error(tmp_path):
    save_llama(tmp_path, tokenizer=True)
    spec = json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))
    spec["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": ""}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(CheckpointError, match=r"tokenizer\.json: not a valid tokenizer"):
        open_checkpoint(tmp_path).tokenizer.encode("a")
