"""Attention as a chip would compute it: whole, or in tiles of keys with an online softmax."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from numerics.arithmetic import approximate, dot, total
from numerics.contract import Approximation, Arithmetic, AttentionNumerics
from numerics.dtypes import Array, DType
from numerics.quant import QuantFormat
from numerics.rounding import Rounding
from registry import ops


def read_back(x: Array, format: QuantFormat, like: Rounding) -> Array:
    """A cast rounds in the chip's way; an integer code is always the nearest."""
    return format.round(x) if format.cast is None else replace(like, dtype=format.cast)(x)


def attention(
    op: ops.Attention, operands: Sequence[Array], arithmetic: Arithmetic, tiles: AttentionNumerics | None
) -> Array:
    queries, keys, values, start, stop = operands
    to = Rounding.of(arithmetic, arithmetic.accumulator)
    exp_error = arithmetic.functions.get("exp", Approximation())
    tanh_error = arithmetic.functions.get("tanh", Approximation())
    rows, heads, width = queries.shape
    slots, groups, out_width = values.shape
    first, last = np.maximum(start, 0), np.minimum(stop, slots)
    keys, values = keys[: last.max(initial=0)], values[: last.max(initial=0)]
    value_scales = np.ones((groups, 1, len(values)))
    if tiles is not None:
        keys, values = keys.astype(np.float64), values.astype(np.float64)
        if tiles.keys_values.scale_by == "row" and values.size:
            value_scales = tiles.keys_values.scales(values).transpose(1, 2, 0)
        queries = read_back(queries, tiles.queries, to)
        keys, values = (read_back(x, tiles.keys_values, to) for x in (keys, values))
    queries = queries.reshape(rows, groups, heads // groups, width)
    carrier = np.float32 if to.dtype is DType.F32 else np.float64  # converted once, not for each row
    keys, values = (np.ascontiguousarray(x.swapaxes(0, 1), carrier) for x in (keys, values))

    def exp(x: Array) -> Array:
        x = to(x).astype(np.float64)
        return to(approximate(np.exp(x), x, exp_error)).astype(np.float64)

    def capped(scores: Array, cap: float) -> Array:
        x = to(scores / cap).astype(np.float64)
        return to(to(approximate(np.tanh(x), x, tanh_error)) * np.float64(cap)).astype(np.float64)

    def tiled(scores: Array, seen: slice, tiles: AttentionNumerics) -> tuple[Array, Array]:
        """The weights as they are summed, and as they are stored to be multiplied by the values."""
        size = min(tiles.key_tile, slots)
        count, before = seen.stop - seen.start, seen.start % size

        def in_tiles(x: Array, padding: float) -> Array:
            padded = np.full((*x.shape[:-1], -(-(before + count) // size) * size), padding, np.float64)
            padded[..., before : before + count] = x
            return padded.reshape(*x.shape[:-1], padded.shape[-1] // size, size)

        scores, scales = in_tiles(scores, -np.inf), in_tiles(value_scales[..., seen], 0)
        running = np.maximum.accumulate(scores.max(-1, keepdims=True), axis=-2)
        weights, rescale = exp(scores - running), exp(running - running[..., -1:, :])
        stored = read_back(weights * scales, tiles.weights, to) / np.where(scales == 0, 1, scales)
        flat = (to(x * rescale).reshape(*x.shape[:2], x.shape[2] * size) for x in (weights, stored))
        summed, multiplied = (x[..., before : before + count] for x in flat)
        return summed, multiplied

    out = np.zeros((rows, groups, heads // groups, out_width))
    for row in np.flatnonzero(first < last):
        seen = slice(int(first[row]), int(last[row]))
        scores = to(dot(queries[row], keys[:, seen].swapaxes(1, 2), to) * np.float64(op.scale)).astype(np.float64)
        if op.cap is not None:
            scores = capped(scores, op.cap)
        if tiles is None:
            weights = stored = exp(scores - scores.max(-1, keepdims=True))
        else:
            weights, stored = tiled(scores, seen, tiles)
        out[row] = to(dot(stored, values[:, seen], to).astype(np.float64) / total(weights, 2, to))
    return out.reshape(rows, heads, out_width)
