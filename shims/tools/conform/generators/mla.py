"""Multi-head latent attention (MLA)."""

from collections.abc import Iterator

import numpy as np

from numerics import DType, WeightFormat
from registry.ir import Node, TensorType
from registry.ops.mla import LatentAttending
from shims.tools.conform.draw import BRIEF, THOROUGH, CaseGenerator, Draw, cases
from shims.tools.conform.generators.attention import Spans, draw_spans

WIDEST_PART = 40


def attentions(kind: type[LatentAttending]) -> Iterator[CaseGenerator]:
    yield cases(THOROUGH, latent_attention, kind, "causal", DType.F16, (WeightFormat.Q8_0, WeightFormat.Q8_0), 4)
    yield cases(THOROUGH, latent_attention, kind, "ragged", DType.F16, (WeightFormat.F32, WeightFormat.Q8_0), 3)
    yield cases(BRIEF, latent_attention, kind, "window", DType.F32, (WeightFormat.F32, WeightFormat.F32), 4)
    yield cases(BRIEF, latent_attention, kind, "causal", DType.E4M3, (WeightFormat.Q4_K, WeightFormat.Q4_K), 4)
    yield cases(BRIEF, latent_attention, kind, "causal", DType.F16, (None, WeightFormat.F32), 4)


def latent_attention(
    d: Draw,
    kind: type[LatentAttending],
    spans: Spans,
    kept: DType,
    formats: tuple[WeightFormat | None, WeightFormat],
    heads: int,
) -> Node:
    """The slots that no row sees hold NaN."""
    slots, rank = d.terms(), d.width(max(format.block for format in formats if format))
    plain, rotated, value = (min(d.width(), WIDEST_PART) for _ in range(3))
    start, stop = draw_spans(d, spans, slots)
    slot, latents = np.arange(slots)[:, None], d.input((slots, rank + rotated), kept)
    d.known[latents][~((start <= slot) & (slot < stop)).any(axis=1)] = np.nan
    queries = d.input((d.rows, heads, plain + rotated))
    keys, values = (d.weight(heads * n, rank, format) for n, format in zip((plain, value), formats, strict=True))
    first, last = (d.holding(TensorType((d.rows,), DType.I32), edge) for edge in (start, stop))
    return kind(queries, latents, keys, values, first, last, max(rank * plain + rotated, 1) ** -0.5)
