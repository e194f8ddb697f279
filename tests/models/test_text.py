"""A long text, tokenized a piece at a time, against the tokenizers library on all of it."""

from itertools import islice, repeat

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from shims.checkpoints import Tokenizer
from shims.decoding import PIECE
from shims.models.text import LONGEST_UNCUT, token_pieces
from shims.models.workload import sample_text

WORDS = [*sample_text().split(), "1234567", "  ", "\n\n", "don't", "日本語、", "😀", "<s>"]
TEXT = " ".join(np.random.default_rng(0).choice(WORDS, 45_000))


def trained(style):
    """In the SentencePiece style a text gains a leading space, and tokens may span words."""
    backend = tokenizers.Tokenizer(models.BPE())
    if style == "byte level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>"], show_progress=False)
    backend.train_from_iterator([TEXT[:5000], "a" * 64], trainer)
    return backend, Tokenizer("test", backend, [0], None, None)


@pytest.mark.parametrize("style", ["byte level", "sentencepiece"])
def test_the_pieces_are_the_tokens_of_the_whole(style):
    backend, tokenizer = trained(style)
    pieces = list(token_pieces(tokenizer, TEXT))
    assert len(pieces) > 3
    assert [token for piece in pieces for token in piece] == backend.encode(TEXT).ids


def test_an_endless_text_gives_its_first_tokens():
    _, tokenizer = trained("byte level")
    assert all(islice(token_pieces(tokenizer, repeat("and so on ")), 2))


def test_a_text_with_no_place_to_cut_loses_nothing():
    backend, tokenizer = trained("byte level")
    pieces = list(token_pieces(tokenizer, "a" * (LONGEST_UNCUT + PIECE)))
    assert len(pieces) == 2
    assert sum(backend.id_to_token(token).count("a") for piece in pieces for token in piece) == LONGEST_UNCUT + PIECE
