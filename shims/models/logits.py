"""What logits say of the next token, in float64."""

from collections.abc import Iterator

import numpy as np

from numerics import Array
from shims.models.decoder import Decoder

CHUNK = 256
"""The rows of logits that exist at a time."""


def chunked_logits(decoder: Decoder, tokens: Array) -> Iterator[tuple[Array, Array]]:
    """Feed all the tokens but the last, and give the logits after each, with the tokens that they predict."""
    fed, following = tokens[:-1], tokens[1:]
    for at in range(0, len(fed), CHUNK):
        yield decoder.feed(fed[at : at + CHUNK], all_logits=True), following[at : at + CHUNK]


def log_probabilities(row: Array) -> Array:
    shifted = np.asarray(row, np.float64) - float(row.max())
    result: Array = shifted - np.log(np.exp(shifted).sum())
    return result


def divergence(log_p: Array, log_q: Array) -> float:
    """KL(p || q), in nats."""
    return float(np.exp(log_p) @ (log_p - log_q))
