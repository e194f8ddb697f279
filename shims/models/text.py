"""A text of any length as tokens, and as the windows in which a model reads it."""

import re
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from numerics import Array, ShimsError
from shims.checkpoints import Tokenizer
from shims.decoding import PIECE, Text, text_pieces
from shims.models.model import Model

MARGIN = 1024
"""The characters on each side of a cut that are tokenized with it."""
MOST_TRIES = 64
LONGEST_UNCUT = 16 * PIECE

_WORD_END = re.compile(r"(?<=\w)\W")


def text_windows(model: Model, text: Text, context: int, tokens: int | None = None) -> Iterator[Array]:
    """The first `tokens` of a text, or all, in i32 windows of `context` that do not overlap. The last may be shorter.

    Each window starts with the BOS token, if the tokenizer starts a text with one.
    """
    if model.tokenizer is None:
        raise ShimsError(f"{model.name} has no tokenizer, so it cannot read a text")
    opening = model.tokenizer.encode("")
    if context <= len(opening):
        raise ShimsError(f"a context of {context} has no room for text after the BOS token")
    ids = islice(chain.from_iterable(token_pieces(model.tokenizer, text)), tokens)
    while own := list(islice(ids, context - len(opening))):
        yield np.array(opening + own, np.int32)


def token_pieces(tokenizer: Tokenizer, text: Text) -> Iterator[list[int]]:
    """The tokens that the whole text would give, without BOS, while only a piece of it is in memory.

    The text is cut only where no token crosses. What follows a cut is tokenized after the margin before it, so that
    the tokenizer does not take it for the start of a text.
    """
    margin = held = ""
    enough = PIECE
    for piece in text_pieces(text):
        held += piece
        if len(held) < enough:
            continue
        cut = _clean_cut(tokenizer, held)
        if cut is None and len(held) < LONGEST_UNCUT:
            enough = len(held) + PIECE
            continue
        cut = cut or len(held)
        yield _after(tokenizer, margin, held[:cut])
        margin, held, enough = held[cut - MARGIN : cut], held[cut:], PIECE
    yield _after(tokenizer, margin, held)


def _clean_cut(tokenizer: Tokenizer, text: str) -> int | None:
    """A word's end in the latter part of the text, before which the tokens do not depend on what follows."""
    ends = _WORD_END.finditer(text, len(text) - PIECE // 2, len(text) - MARGIN)
    for cut in islice((end.start() for end in ends), MOST_TRIES):
        before = tokenizer.encode(text[cut - MARGIN : cut])
        if tokenizer.encode(text[cut - MARGIN : cut + MARGIN])[: len(before)] == before:
            return cut
    return None


def _after(tokenizer: Tokenizer, margin: str, text: str) -> list[int]:
    """The tokens of a text that follows a margin. After a cut through a token, it starts afresh."""
    before, both = tokenizer.encode(margin), tokenizer.encode(margin + text)
    return both[len(before) :] if both[: len(before)] == before else _after(tokenizer, "", text)
