"""A graph and its samples, or a language model and its text, as one graph and the inputs of its runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import cast

import numpy as np

from numerics import Array, ShimsError, whole
from registry.ir import Rows, TensorGraph
from shims.decoding import Text, text_name
from shims.models.model import Model
from shims.models.text import text_windows
from shims.samples import Data, Sample, read_samples, sample_count

CONTEXT = 512
CHUNK = 64
"""The most tokens in a run. Every value of a run is in memory at once, attention's scores included."""


@dataclass(frozen=True)
class Feeding:
    graph: TensorGraph
    sequences: Iterator[list[Sample]]
    """The runs of each go in order, from a state of zeros: a graph's one sample, or the chunks of a window."""
    count: int | None
    """At most, if that is known."""


def feeding(subject: TensorGraph | Model, data: Data | Text, limit: int | None, context: int | None) -> Feeding:
    limit = None if limit is None else whole("the number of samples", limit, least=1)
    if isinstance(subject, TensorGraph):
        if context is not None:
            raise ShimsError("a graph's context cannot be set")
        samples = islice(read_samples(data, subject), limit)
        count = sample_count(data, subject, limit)
        return Feeding(subject, ([sample] for sample in samples), count)
    if not isinstance(subject, Model):
        raise ShimsError(f"the model is a TensorGraph or a Model, not {type(subject).__name__}")
    text = cast(Text, data)
    context = min(CONTEXT, subject.context()) if context is None else subject.context(context)
    windows = enumerate(islice(text_windows(subject, text, context), limit))
    graph = subject.graph(Rows(1, min(CHUNK, context)), context, all_logits=True)
    return Feeding(graph, (_chunks(f"{text_name(text)}, window {number}", each) for number, each in windows), limit)


def _chunks(name: str, tokens: Array) -> list[Sample]:
    places = np.split(np.arange(len(tokens), dtype=np.int32), range(CHUNK, len(tokens), CHUNK))
    return [Sample(name, {"tokens": tokens[each], "positions": each, "slots": each}) for each in places]
