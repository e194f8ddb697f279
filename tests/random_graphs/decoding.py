"""Steps of a decoder, for the rules that no imported graph meets. Each is built as a graph and computed in torch."""

import numpy as np
import torch

from shims import GraphBuilder, Rows, ops

SLOTS = 24
MISSES = {
    "rotate_write": ["keys have other angles", "values have other slots", "keys are shown"],
    "decode_attention": ["many rows"],
    "prefill_attention": ["few rows"],
    "last_row": ["rows are mixed", "the norm is shown"],
}
"""For each rule, the changes to a step that must each keep it from firing."""
HITS = {"decode_attention": "few rows", "prefill_attention": "many rows"}
"""The change that a rule needs, if any."""


def step(d, changes):
    """The graph, its inputs, and its outputs by torch."""
    rows = d.among(5, 9) if "many rows" in changes else d.among(2, 4) if "few rows" in changes else d.among(1, 3, 7)
    groups, width = d.among(1, 2), d.among(4, 8)
    heads, first = groups * d.among(1, 3), d.among(0, 5)
    slots = np.arange(first, first + rows, dtype=np.int32)
    shapes = {"q": (heads, width), "k": (groups, width), "v": (groups, width)}
    shapes |= dict.fromkeys(["cos", "sin", "other"], (width // 2,))
    inputs = {name: d.weight(rows, *shape).numpy() for name, shape in shapes.items()}
    inputs |= {"slots": slots, "flipped": slots[::-1].copy(), "stop": slots + 1}
    inputs["start"] = np.maximum(slots - d.among(2, SLOTS), 0)
    keys_by = "other" if "keys have other angles" in changes else "cos"
    values_at = "flipped" if "values have other slots" in changes else "slots"
    gain, weight, cap = d.factors(heads * width), d.weight(6, heads * width), d.among(None, 2.0)

    b, count = GraphBuilder(), d.among(rows, Rows(1, rows + 1 - (rows == 4)))
    x = {name: b.input(name, (count, *array.shape[1:]), array.dtype) for name, array in inputs.items()}
    keys = ops.Rotate(x["k"], x[keys_by], x["sin"])
    caches = [b.state(name, (SLOTS, groups, width)) for name in ("keys", "values")]
    written = b.scatter(caches[0], x["slots"], keys), b.scatter(caches[1], x[values_at], x["v"])
    queries = ops.Rotate(x["q"], x["cos"], x["sin"])
    mixed = ops.Attention(queries, *map(b.update, caches, written), x["start"], x["stop"], 0.5, cap)
    normed = b.rms_norm(b.reshape(mixed, (count, heads * width)), b.constant(gain.numpy()), 0.1)
    product = b.linear(normed, b.constant(weight.numpy()))
    built = {
        "y": b.last_row(b.softmax(product, 0) if "rows are mixed" in changes else product),
        **({"keys": keys} if "keys are shown" in changes else {}),
        **({"normed": normed, "product": product} if "the norm is shown" in changes else {}),
    }

    t = {name: torch.from_numpy(array) for name, array in inputs.items()}
    keys = _rotated(t["k"], t[keys_by], t["sin"])
    mixed = _attended(_rotated(t["q"], t["cos"], t["sin"]), (t["slots"], keys), (t[values_at], t["v"]), t, cap)
    normed = torch.rms_norm(mixed.flatten(1), [heads * width], gain, 0.1)
    product = normed @ weight.T
    last = (product.softmax(0) if "rows are mixed" in changes else product)[-1:]
    wanted = {"y": last, "keys": keys, "normed": normed, "product": product}
    return b.build(built), inputs, {name: wanted[name].numpy() for name in built}


def _rotated(x, cos, sin):
    (low, high), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _attended(queries, keys, values, spans, cap):
    """`keys` and `values` are each the slots and the rows that are written to an empty KV cache."""
    keys, values = (
        torch.zeros(SLOTS, *rows.shape[1:])
        .index_put([slots], rows)
        .repeat_interleave(len(queries[0]) // len(rows[0]), 1)
        for slots, rows in (keys, values)
    )
    scores = torch.einsum("rhd,shd->hrs", queries, keys) * 0.5
    scores = scores if cap is None else cap * (scores / cap).tanh()
    slot = torch.arange(SLOTS)
    seen = (spans["start"][:, None] <= slot) & (slot < spans["stop"][:, None])
    return torch.einsum("hrs,shd->rhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), values)
