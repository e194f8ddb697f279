"""The tokens of a GGUF file that have a role: those that it names by id, and those that are known by their text."""

from enum import IntEnum

from shims.checkpoints.gguf.metadata import Metadata

# fmt: off
_ENDS = frozenset({
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>",
    "<|call|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<\uff5cend▁of▁sentence\uff5c>",
    "<|fim_pad|>", "<|fim_repo|>", "<|repo_name|>", "<|file_sep|>",
})
"""Each ends a text, though a file may not list it, and may mark it as an ordinary word."""
_ENDS_IF_CONTROL = frozenset({
    "</s>", "<eos>", "[EOS]", "<EOT>", "[EOT]", "<fim-pad>", "<fim_pad>", "<fim-repo>", "<reponame>",
})
"""These can be words as well: Gemma and Qwen have `</s>` as a tag of HTML."""
# fmt: on


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


def token_id(metadata: Metadata, role: str) -> int | None:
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


def kinds_of(metadata: Metadata, tokens: list[str]) -> list[int]:
    """Some files mark a control token as an ordinary word, but a template that spells it out must get the one token."""
    kinds = list(metadata.array("tokenizer.ggml.token_type", int) or [Kind.NORMAL] * len(tokens))
    if len(kinds) != len(tokens):
        raise metadata.error(f"tokenizer.ggml.token_type has {len(kinds)} entries for {len(tokens)} tokens")
    roles = (token_id(metadata, role) for role in ("bos", "eos", "unknown", "padding")) if tokens else ()
    marked = [id for id in roles if id is not None and tokens[id].startswith("<")]
    for id in *marked, *(id for id, token in enumerate(tokens) if token in _ENDS):
        kinds[id] = Kind.CONTROL
    return kinds


def end_ids(metadata: Metadata) -> frozenset[int]:
    tokens = metadata.array("tokenizer.ggml.tokens", str) or []
    texts = _ENDS | _ENDS_IF_CONTROL
    if "<|return|>" in tokens and "<|call|>" in tokens:
        texts -= {"<|end|>"}  # in the harmony format it ends one message of an answer that has several
    kinds = kinds_of(metadata, tokens)
    spelled = (id for id, token in enumerate(tokens) if token in texts and kinds[id] == Kind.CONTROL)
    listed = (token_id(metadata, role) for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
    return frozenset(end for end in (*spelled, *listed) if end is not None)


def suppressed_ids(metadata: Metadata) -> frozenset[int]:
    return frozenset(metadata.array("tokenizer.ggml.suppress_tokens", int) or ())


def strips_after(metadata: Metadata, token: str) -> bool:
    """Whether a special token takes the white space after it. No key says; as in llama.cpp, Phi-3 is known by name."""
    name = (metadata.get("general.name", str) or "").lower()
    return ("phi-3" in name or "phi3" in name) and token not in ("<unk>", "<s>", "<|endoftext|>")
