"""The tokenizer that a GGUF file describes, rebuilt to give the ids that the original gave."""

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

from numerics import unknown
from shims.checkpoints.chat import ChatTemplate
from shims.checkpoints.errors import library_call
from shims.checkpoints.gguf.metadata import Metadata
from shims.checkpoints.tokenizer import Tokenizer

if TYPE_CHECKING:
    import tokenizers

MAX_PIECE = 1024
"""Characters in a SentencePiece token. Finding its merges takes the square of that."""


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


@dataclass(frozen=True)
class _Words:
    """How a byte-level tokenizer cuts text before merging. The file gives only a name for this."""

    patterns: tuple[str, ...]
    composed: bool = False
    """Text is first put in Unicode's composed form."""
    whole: bool = False
    """A word that is in the vocabulary is taken as it is, whatever the merges would make of it."""
    bos: bool = False
    """Whether a text opens with the begin-of-text token, where the file doesn't say."""


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LETTERS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
"""DeepSeek-V2's letters. They are most of those that have a case, but no class of Unicode's."""
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[{_CASED}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_WORDS = {
    "default": _Words((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    **dict.fromkeys(("gpt-2", "phi-2"), _Words((_GPT2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Words((r"\p{N}", _GPT2))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), _Words((rf"{_LETTERS}|\p{{N}}{{1,3}}|{_REST}",), whole=True, bos=True)
    ),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Words((rf"{_LETTERS}|\p{{N}}|{_REST}",), composed=True)),
    "qwen35": _Words((_QWEN35,), composed=True),
    "tekken": _Words((_TEKKEN,), whole=True, bos=True),
    "deepseek-llm": _Words(_DEEPSEEK_V2),
    "deepseek-v3": _Words(_DEEPSEEK_V3),
}


def end_ids(metadata: Metadata) -> frozenset[int]:
    ends = [_token_id(metadata, role) for role in ("eos", "eot", "eom")]
    tokens = metadata.array("tokenizer.ggml.tokens", str) or []
    if "<end_of_turn>" in tokens:  # it ends Gemma's answers, and a file need not list it
        ends.append(tokens.index("<end_of_turn>"))
    return frozenset(end for end in ends if end is not None)


def build(metadata: Metadata) -> Tokenizer | None:
    model = metadata.get("tokenizer.ggml.model", str)
    if model in (None, "none", "no_vocab"):
        return None
    if model not in (models := ("gpt2", "llama")):
        raise metadata.error(unknown("tokenizer.ggml.model", model, models))
    if not (tokens := metadata.array("tokenizer.ggml.tokens", str)):
        raise metadata.error("tokenizer.ggml.tokens is missing or empty")
    kinds = metadata.array("tokenizer.ggml.token_type", int) or [_Kind.NORMAL] * len(tokens)
    if len(kinds) != len(tokens):
        raise metadata.error(f"tokenizer.ggml.token_type has {len(kinds)} entries for {len(tokens)} tokens")

    roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    special = {name: tokens[id] for name, role in roles.items() if (id := _token_id(metadata, role)) is not None}
    # Some files mark these as ordinary words, but a template that spells one out must get the one token.
    markers = {token for token in special.values() if token.startswith("<")}
    kinds = [_Kind.CONTROL if token in markers else kind for token, kind in zip(tokens, kinds, strict=True)]
    text = metadata.get("tokenizer.chat_template", str)
    template = ChatTemplate(str(metadata.path), text, special) if text else None
    add_bos, bos = metadata.get("tokenizer.ggml.add_bos_token", bool), _token_id(metadata, "bos")
    if add_bos is None:
        add_bos = model == "llama" or _words(metadata).bos

    from tokenizers import AddedToken

    with library_call(f"{metadata.path}: its tokenizer is not valid"):
        backend = _byte_level(metadata, tokens) if model == "gpt2" else _sentencepiece(metadata, tokens, kinds)
        backend.add_tokens(
            [
                AddedToken(token, special=kind != _Kind.USER_DEFINED, normalized=False)
                for token, kind in zip(tokens, kinds, strict=True)
                if kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)
            ]
        )
        opening = [bos] if add_bos and bos is not None else []
        return Tokenizer(str(metadata.path), backend, opening, _token_id(metadata, "eos"), template)


def _token_id(metadata: Metadata, role: str) -> int | None:
    key = f"tokenizer.ggml.{role}_token_id"
    token = metadata.get(key, int)
    if token is None and metadata.get("tokenizer.ggml.model", str) == "llama":
        token = {"unknown": 0, "bos": 1, "eos": 2}.get(role)
    if token is None or token in (-1, 0xFFFFFFFF):
        return None
    tokens = metadata.array("tokenizer.ggml.tokens", str)
    if token < 0 or (tokens and token >= len(tokens)):
        raise metadata.error(f"{key} is {token}, which is outside the vocabulary")
    return token


def _words(metadata: Metadata) -> _Words:
    name = metadata.get("tokenizer.ggml.pre", str) or "default"
    if name not in _WORDS:
        raise metadata.error(unknown("tokenizer.ggml.pre", name, _WORDS))
    return _WORDS[name]


def _byte_level(metadata: Metadata, tokens: list[str]) -> "tokenizers.Tokenizer":
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    words = _words(metadata)
    if (lines := metadata.array("tokenizer.ggml.merges", str)) is None:
        raise metadata.error("tokenizer.ggml.merges is missing")
    ids = {token: id for id, token in enumerate(tokens)}
    merges = [line.partition(" ")[::2] for line in lines]
    for left, right in merges:
        if left + right not in ids:
            raise metadata.error(f"tokenizer.ggml.merges joins {left!r} and {right!r}, but no token is the result")
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=words.whole))
    if words.composed:
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spelling])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(metadata: Metadata, tokens: list[str], kinds: list[int]) -> "tokenizers.Tokenizer":
    from tokenizers import Tokenizer, decoders, models, normalizers

    scores = metadata.array("tokenizer.ggml.scores", float) or [0.0] * len(tokens)
    if len(scores) != len(tokens):
        raise metadata.error(f"tokenizer.ggml.scores has {len(scores)} entries for {len(tokens)} tokens")
    if max(map(len, tokens)) > MAX_PIECE:
        raise metadata.error(f"tokenizer.ggml.tokens has one over the limit of {MAX_PIECE} characters")
    ids = {token: id for id, token in enumerate(tokens)}
    # SentencePiece joins the neighbours whose union scores best, the leftmost among equals. A table of merges
    # can't say "leftmost"; preferring the longer left part grows a run of spaces from its left in the same way.
    ranked = sorted(
        (-score, -cut, token[:cut], token[cut:])
        for token, score, kind in zip(tokens, scores, kinds, strict=True)
        if kind == _Kind.NORMAL
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    )
    unk = _token_id(metadata, "unknown")
    fallback = {} if unk is None else {"unk_token": tokens[unk]}
    merges = [(left, right) for _, _, left, right in ranked]
    backend = Tokenizer(models.BPE(ids, merges, byte_fallback=True, fuse_unk=True, **fallback))

    prefixed = metadata.get("tokenizer.ggml.add_space_prefix", bool) is not False
    spaces = normalizers.Replace(" ", "▁")
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces]) if prefixed else spaces
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixed))])
    return backend
