"""Long sums: honest f32 orders of adding them, written apart from the emulator, and data that is hard on each."""

import numba
import numpy as np

from registry.analysis.verdict import judge
from shims import Arithmetic, Contract, GraphBuilder, ops

NEAREST = Contract(name="f32", default=Arithmetic(functions={"exp": {"relative": 2.0**-22}}))
TRUNCATING = Contract(name="truncating", default=NEAREST.default.model_copy(update={"rounding": "toward_zero"}))


def in_sequence(terms):
    return np.cumsum(terms, -1, dtype=np.float32)[..., -1]


def in_pairs(terms):
    while terms.shape[-1] > 1:
        even = terms.shape[-1] // 2 * 2
        terms = np.concatenate([terms[..., :even:2] + terms[..., 1:even:2], terms[..., even:]], -1)
    return terms[..., 0]


def in_lanes(terms):
    return in_sequence(np.stack([in_sequence(terms[..., lane::4]) for lane in range(4)], -1))


@numba.njit
def _truncated(rows):
    sums = np.zeros(len(rows), np.float32)
    for row in range(len(rows)):
        for term in rows[row]:
            exact = np.float64(sums[row]) + term
            nearest = np.float32(exact)
            sums[row] = np.nextafter(nearest, np.float32(0)) if abs(nearest) > abs(exact) else nearest
    return sums


def by_truncation(terms):
    return _truncated(terms.reshape(-1, terms.shape[-1])).reshape(terms.shape[:-1])


ORDERS = {
    "in sequence": (in_sequence, NEAREST),
    "backwards": (lambda terms: in_sequence(terms[..., ::-1]), NEAREST),
    "in pairs": (in_pairs, NEAREST),
    "in lanes": (in_lanes, NEAREST),
    "largest first": (lambda terms: in_sequence(-np.sort(-terms, -1)), NEAREST),
    "smallest first": (lambda terms: in_sequence(np.sort(terms, -1)), NEAREST),
    "by truncation": (by_truncation, TRUNCATING),
}


def _one_huge(rng, shape):
    x = rng.uniform(0.5, 1, shape)
    x[..., 0] = 10 ** rng.uniform(3, 8)
    return x


DATA = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.random(shape),
    "flat": lambda rng, shape: np.full(shape, rng.uniform(0.05, 2)),
    "nearly flat": lambda rng, shape: rng.uniform(0.05, 2) + rng.standard_normal(shape) * 10 ** rng.uniform(-7, -1),
    "two halves": lambda rng, shape: (
        np.where(np.arange(shape[-1]) < shape[-1] // 2, *rng.standard_normal(2)) + np.zeros(shape)
    ),
    "few values": lambda rng, shape: rng.choice(rng.standard_normal(rng.integers(2, 40)), shape),
    "same rows": lambda rng, shape: rng.random(shape[-1]) + np.zeros(shape),
    "sparse": lambda rng, shape: np.maximum(rng.standard_normal(shape) - 1, 0),
    "heavy tail": lambda rng, shape: np.exp(rng.standard_normal(shape) * rng.uniform(1, 5)),
    "one huge": _one_huge,
    "ramp": lambda rng, shape: np.linspace(0, rng.uniform(1, 4), shape[-1]) + np.zeros(shape),
}


def on(kind, /, *arrays, **fields):
    """The op on inputs like these arrays."""
    b = GraphBuilder()
    return kind(*(b.input(str(n), array.shape, array.dtype) for n, array in enumerate(arrays)), **fields)


def linear(x, weight, add=in_sequence):
    return add(x[:, None] * weight)


def attention(q, k, v, add=in_sequence):
    """Of one row: q[heads, d], k[slots, d] and v[slots, e]."""
    scores = linear(q, k, add) * np.float32(q.shape[-1] ** -0.5)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (linear(weights, v.T, add) / add(weights)[:, None])[None]


def online(scores, values):
    """A softmax that rescales at each key. Gives the top score, the sum of the weights, and that of weighted values."""
    top, total, mixed = np.float32([-np.inf, 0, 0])
    for score, value in zip(scores, values, strict=True):
        top, before = max(top, score), top
        rescaling, weight = np.exp(before - top), np.exp(score - top)
        total, mixed = total * rescaling + weight, mixed * rescaling + weight * value
    return top, total, mixed


def attention_op(q, k, v):
    operands = q[None], k[:, None], v[:, None], np.int32([0]), np.int32([len(k)])
    return on(ops.Attention, *operands, scale=q.shape[-1] ** -0.5), operands


def false_alarms(seed, most_terms=32768):
    """Puts a matmul, a mean, a norm and attention, each summed in every order, to the judge. Gives what fails."""
    rng = np.random.default_rng(seed)
    terms = int(2 ** rng.uniform(4, np.log2(most_terms)))
    rows, columns = [(1, 1), (1, 40), (6, 8), (40, 1)][seed % 4]
    left, right = rng.choice(list(DATA), 2)
    right = right if seed % 3 else left
    x, weight, k = (np.float32(DATA[kind](rng, (n, terms))) for kind, n in [(left, rows), (right, columns), (left, 8)])
    q = np.float32(rng.standard_normal((2, 8)) * 10 ** rng.uniform(-3, 0.7))
    count, eps = np.float32(terms), np.float32(1e-5)
    for order, (add, contract) in ORDERS.items():
        norm = x / np.sqrt(add(x * x)[:, None] / count + eps) * weight[0]
        for op, operands, got in [
            (on(ops.Linear, x, weight), (x, weight), linear(x, weight, add)),
            (on(ops.Reduce, x, kind="mean", axis=1), (x,), add(x)[:, None] / count),
            (on(ops.RmsNorm, x, weight[0], eps=eps), (x, weight[0]), norm),
            (*attention_op(q, k.T, weight.T), attention(q, k.T, weight.T, add)),
        ]:
            if not (verdict := judge(op, operands, [got], 1, contract)).within:
                yield f"{op.mnemonic} of {terms} terms, {left} by {right}, {order}: {verdict.reason}"
