"""For each shared rule that an imported graph can meet, spellings that it matches and near misses that it must not.

A pattern takes x[batch, rows, width], where the width is a multiple of 4.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

PATTERNS = {}
"""By the name of the rule."""
TANH_GELU = math.sqrt(2 / math.pi)


class Spellings(NamedTuple):
    hits: list
    misses: list


class Draw:
    """Seeded choices and weights. Values that a spelling `shows` are outputs too, so no rule may absorb them."""

    def __init__(self, seed):
        self.random, self.shown = np.random.default_rng(seed), []
        self.hides_slots = False
        """Whether there is a causal mask, behind which a NaN may or may not stay."""

    def among(self, *choices):
        return choices[self.random.integers(len(choices))]

    def weight(self, *shape):
        return constant(self.random.standard_normal(shape))

    def factors(self, *shape):
        """Of either sign, and far from zero."""
        return constant(self.random.uniform(0.5, 2, shape) * self.random.choice([-1, 1], shape))

    def linear(self, x, width=None):
        terms = x.shape[-1]
        return x @ constant(self.random.standard_normal((terms, width or terms)) / math.sqrt(terms))

    def shows(self, x):
        self.shown.append(x)
        return x


def pattern(function):
    PATTERNS[function.__name__] = function
    return function


def constant(values, dtype=np.float32):
    return torch.from_numpy(np.array(values, dtype))


def turned(x):
    """With its last two axes swapped."""
    return x.permute([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def mean(x, axis):
    return x.mean(axis, True)


def centred(x, axis):
    return x - mean(x, axis)


def normed(x, axis=-1, eps=0.1):
    return x / (mean(x * x, axis) + eps).sqrt()


def rms_norm(d, x):
    return torch.rms_norm(x, x.shape[-1:], d.factors(x.shape[-1]), 0.1)


def silu(x):
    return x * x.sigmoid()


@pattern
def drop_identity(d, x):
    wider = np.ones((2, *x.shape))
    return Spellings(
        [lambda: -x * 1, lambda: -x / 1, lambda: -x - 0, lambda: torch.where(constant(False, bool), x, -x)],
        [lambda: x * 1.001, lambda: 0 - x, lambda: 1 / (x.abs() + 1), lambda: x * constant(wider), lambda: x + 0],
    )


@pattern
def merge_moves(d, x):
    batch, rows, width = x.shape
    return Spellings(
        [
            lambda: x.reshape([-1, 2]).reshape([rows, batch, width]),
            lambda: x.permute([2, 0, 1]).permute(d.among([1, 2, 0], [2, 0, 1], [0, 2, 1])),
            lambda: x.reshape([1, -1, width]).abs().permute([1, 0, 2]),
        ],
        [lambda: turned(turned(x).reshape([batch, rows, width])), lambda: turned(x.reshape([batch, -1, 2]))],
    )


@pattern
def sink_transpose(d, x):
    batch, rows, width = x.shape
    axis = d.among(0, 1, 2)
    return Spellings(
        [
            lambda: turned(x) * d.factors(*d.among([rows], [width, 1], [width, rows], [batch, 1, 1])),
            lambda: turned(x).amax(axis, True) - turned(x),
            lambda: torch.cat([turned(x), turned(-x)], axis),
            lambda: turned(x).narrow(1, 1, width // 2),
            lambda: turned(x).softmax(1),
            lambda: turned(x).reshape([batch, 2, width // 2, rows]),
            lambda: d.linear(x.reshape([batch, rows, 2, -1]).permute([0, 2, 1, 3])),
        ],
        [
            lambda: turned(x) + x.reshape([batch, width, rows]),
            lambda: turned(x).softmax(2),
            lambda: turned(x).reshape([batch, -1]),
            lambda: d.linear(turned(x)),
            lambda: rms_norm(d, turned(x)),
        ],
    )


@pattern
def spelled_relu(d, x):
    return Spellings(
        [lambda: torch.maximum(x, constant(0)), lambda: torch.maximum(constant([0]), x)],
        [
            lambda: torch.maximum(x, constant(0.01)),
            lambda: torch.maximum(x, constant(np.arange(x.shape[-1]) % 2)),
            lambda: torch.where(x > 0, x, constant(0)),
        ],
    )


@pattern
def spelled_silu(d, x):
    return Spellings(
        [lambda: silu(x), lambda: x.sigmoid() * x, lambda: x / ((-x).exp() + 1)],
        [lambda: x * (x * 1.702).sigmoid(), lambda: x / (x.exp() + 1), lambda: x / ((-x).exp() + 1.01)],
    )


@pattern
def spelled_gelu(d, x):
    def by_erf(root=math.sqrt(2), one=1, half=0.5):  # noqa: B008
        return x * ((x / root).erf() + one) * half

    def by_tanh(power=3, factor=0.044715):
        return x * 0.5 * (((x + x.pow(power) * factor) * TANH_GELU).tanh() + 1)

    return Spellings(
        [by_erf, by_tanh, lambda: x / 2 * ((x * TANH_GELU * (x * x * 0.044715 + 1)).tanh() + 1)],
        [
            lambda: by_erf(root=1.41),
            lambda: by_erf(one=1.01),
            lambda: by_erf(half=1.5),
            lambda: by_tanh(power=2),
            lambda: by_tanh(factor=0.04),
        ],
    )


@pattern
def spelled_layer_norm(d, x):
    axis, other = d.random.permutation([1, 2]).tolist()

    def over(variance):
        return centred(x, axis) * (variance(centred(x, axis).pow(2)) + 0.1).rsqrt()

    return Spellings(
        [lambda: normed(centred(x, axis), axis), lambda: over(lambda y: y.sum(axis, True) / x.shape[axis])],
        [
            lambda: normed(centred(x, other), axis),
            lambda: normed(x - x.amax(axis, True), axis),
            lambda: normed(x - mean(x.abs(), axis), axis),
            lambda: over(lambda y: y.sum(axis, True) / (x.shape[axis] + 1)),
        ],
    )


@pattern
def spelled_rms_norm(d, x):
    axis = d.among(1, 2)
    return Spellings(
        [lambda: normed(x, axis), lambda: x * (mean(x.pow(2), axis) + 0.1).rsqrt()],
        [
            lambda: x / (mean(x * x, axis).sqrt() + 0.1),
            lambda: x / (mean(x * x.tanh(), axis) + 0.1).sqrt(),
            lambda: x / ((x * x).sum(axis, True) * 0.9 + 0.1).sqrt(),
            lambda: x.tanh() / (mean(x * x, axis) + 0.1).sqrt(),
        ],
    )


@pattern
def fold_into_norm(d, x):
    _, rows, width = x.shape
    return Spellings(
        [
            lambda: d.factors(width) * normed(x),
            lambda: normed(centred(x, 2)) * d.factors(1, width) + d.weight(width),
            lambda: (normed(centred(x, 2)) + d.weight(width)) * d.factors(width),
        ],
        [
            lambda: normed(x) * d.factors(rows, 1),
            lambda: normed(x) + d.weight(width),
            lambda: rms_norm(d, x) * d.factors(width),
            lambda: d.shows(normed(x)) * d.factors(width),
        ],
    )


@pattern
def spelled_softmax(d, x):
    axis, other = d.random.permutation([1, 2]).tolist()

    def shares(weights, along=axis):
        return weights / weights.sum(along, True)

    return Spellings(
        [lambda: shares((x - x.amax(axis, True)).exp())],
        [
            lambda: shares((x - x.amax(axis, True)).exp(), other),
            lambda: shares(x.tanh().exp()),
            lambda: (x - x.amax(axis, True)).exp() / mean((x - x.amax(axis, True)).exp(), axis),
        ],
    )


@pattern
def spelled_rotation(d, x):
    batch, rows, width = x.shape
    half = width // 2
    lead = d.among([rows], [batch, rows], [batch, 1], [1])

    def rotated(twice=lambda angles: torch.cat([angles, angles], -1), swap=lambda low, high: [-high, low]):
        angles = twice(d.weight(*lead, half))
        return x * angles.cos() + torch.cat(swap(x.narrow(2, 0, half), x.narrow(2, half, half)), 2) * angles.sin()

    return Spellings(
        [rotated, lambda: rotated(lambda angles: constant(np.tile(angles.numpy(), 2)))],
        [
            lambda: rotated(lambda angles: torch.cat([angles, -angles], -1)),
            lambda: rotated(lambda angles: constant(np.repeat(angles.numpy(), 2, -1))),
            lambda: rotated(swap=lambda low, high: [high, -low]),
            lambda: rotated(swap=lambda low, high: [-low, high]),
        ],
    )


def heads(d, x, count):
    """[batch, count, rows, 4]"""
    return d.linear(x, 4 * count).reshape([*x.shape[:2], count, 4]).permute([0, 2, 1, 3])


def attended(q, k, v, scores=lambda scores: scores, weights=lambda scores: scores.softmax(-1)):
    return weights(scores(q @ turned(k))) @ v


@pattern
def spelled_attention(d, x):
    batch, rows, _ = x.shape
    count = d.among(1, 2, 3)
    mask = d.weight(*d.among([rows], [rows, rows], [batch, 1, 1, rows], [count, rows, 1]))

    def with_(**changes):
        return lambda: attended(*(heads(d, x, count) for _ in "qkv"), **changes)

    def filled(seen, hidden):
        def scores(scores):
            d.hides_slots = True
            return torch.where(constant(seen, bool), scores * 0.5, constant(hidden))

        return with_(scores=scores)

    def cleared(scores):
        return torch.where((weights := scores.softmax(-1)).isnan(), constant(0), weights)

    return Spellings(
        [
            with_(scores=lambda scores: scores / 2 + mask),
            with_(scores=lambda scores: (mask + scores) * 0.3 + d.weight(rows)),
            with_(weights=cleared),
            filled(np.tri(rows), -np.inf),
        ],
        [
            with_(weights=lambda scores: scores.softmax(2)),
            with_(weights=lambda scores: d.shows(scores.softmax(-1))),
            with_(scores=lambda scores: scores.tanh()),
            with_(scores=lambda scores: scores * -0.5),
            with_(scores=lambda scores: scores * d.factors(rows)),
            filled(np.tri(rows), -3),
            filled(np.tri(rows).T, -np.inf),
            filled(np.tri(rows, k=1), -np.inf),
        ],
    )


@pattern
def fold_into_attention(d, x):
    batch, rows, _ = x.shape

    def grouped(axis):
        """Two heads become four: each twice in a row along axis 2, and both in turn along axis 1."""
        shape = [batch, 2, rows, 4]
        k, v = (heads(d, x, 2).reshape([*shape[:axis], 1, *shape[axis:]]) for _ in "kv")
        k, v = (y.expand([batch, 2, 2, rows, 4]).reshape([batch, 4, rows, 4]) for y in (k, v))
        return attended(heads(d, x, 4), k, v)

    def scaled(q, k, v=0.5):
        return attended(heads(d, x, 2) * q, heads(d, x, 2) * k, heads(d, x, 2) * v)

    def masked(mask):
        return attended(*(heads(d, x, 2) for _ in "qkv"), lambda scores: scores + constant(mask))

    return Spellings(
        [lambda: grouped(2), lambda: scaled(0.5, 0.7), lambda: masked(np.zeros((rows, rows)))],
        [lambda: grouped(1), lambda: scaled(-0.5, -0.7), lambda: scaled(1e-8, 1e8), lambda: masked(np.eye(rows))],
    )


@pattern
def attend_by_group(d, x):
    batch, rows, _ = x.shape

    def cached():
        return d.linear(x, 8).reshape([batch, 2, rows, 4])

    def masked(scores):
        return scores + d.weight(*d.among([rows], [batch, 1, 1, rows], [2, 1, rows]))

    return Spellings(
        [lambda: attended(cached().narrow(2, 0, 1), cached(), cached(), masked)],
        [lambda: attended(cached(), heads(d, x, 2), cached(), masked)],
    )


@pattern
def linear_product(d, x):
    _, rows, width = x.shape
    return Spellings(
        [lambda: d.linear(x, 6), lambda: x @ turned(x.reshape([-1, width]).tanh()), lambda: x @ d.weight(width)],
        [lambda: d.weight(3, rows) @ x, lambda: x.reshape([2, -1, width // 2]) @ d.weight(2, width // 2, 3)],
    )


def convolved(d, x, size=1, groups=1, **window):
    """Four channels to six."""
    image = x.reshape([x.shape[0], 4, x.shape[1], -1])
    return F.conv2d(image, d.weight(6, 4 // groups, size, size), groups=groups, **window)


@pattern
def pointwise_conv(d, x):
    return Spellings(
        [lambda: convolved(d, x)],
        [
            lambda: convolved(d, x, stride=2),
            lambda: convolved(d, x, padding=1),
            lambda: convolved(d, x, groups=2),
            lambda: convolved(d, x, 3, padding=1),
        ],
    )


@pattern
def fold_scale(d, x):
    rows = x.shape[1]
    return Spellings(
        [
            lambda: d.linear(x, 6) * d.factors(6),
            lambda: (d.linear(x, 6) + d.weight(6)) / d.factors(1, 6),
            lambda: convolved(d, x, 3, d.among(1, 2), padding=1) * d.factors(6, 1, 1),
        ],
        [
            lambda: d.linear(x, rows + 1) * d.factors(rows, 1),
            lambda: d.factors(6) / (d.linear(x.abs() + 1, 6).abs() + 1),
            lambda: d.shows(d.linear(x, 6)) * d.factors(6),
            lambda: (d.linear(x, 6) + d.weight(rows, 6)) * d.factors(6),
            lambda: d.linear(x * 1e-20, 6) * constant([1e20] * 6),
        ],
    )


@pattern
def fold_shift(d, x):
    rows = x.shape[1]
    return Spellings(
        [
            lambda: d.linear(x, 6) + d.weight(6) + d.weight(6),
            lambda: d.linear(x, 6) - d.weight(6),
            lambda: convolved(d, x, 3, padding=1) + d.weight(6, 1, 1) - d.weight(1, 6, 1, 1),
        ],
        [
            lambda: d.weight(6) - d.linear(x, 6),
            lambda: d.linear(x, 6) - d.weight(rows, 1),
            lambda: d.shows(d.linear(x, 6) + d.weight(6)) + d.weight(6),
        ],
    )


@pattern
def sink_reshape(d, x):
    batch, rows, width = x.shape

    def product(*shape):
        return d.linear(x.reshape([-1, width])).reshape(list(shape))

    return Spellings(
        [lambda: (product(1, batch, rows, width) + d.weight(width)).tanh(), lambda: product(batch, rows, width) * x],
        [lambda: product(-1, 2, 2) * d.factors(2), lambda: product(batch, rows, width) + d.weight(rows, 1)],
    )


@pattern
def gated_product(d, x):
    activation = d.among(silu, F.gelu, torch.relu)
    return Spellings(
        [lambda: activation(d.linear(x, 6)) * d.linear(x, 6), lambda: d.linear(x) * activation(d.linear(x))],
        [
            lambda: activation(d.linear(x)) * d.linear(-x),
            lambda: activation(d.linear(x, 1)) * d.linear(x),
            lambda: activation(d.shows(d.linear(x))) * d.linear(x),
        ],
    )


@pattern
def bias_epilogue(d, x):
    rows = x.shape[1]
    return Spellings(
        [lambda: d.linear(x, 6) + d.weight(6), lambda: x.amax(0, True).amax(1, True).reshape([-1]) + d.linear(x)],
        [lambda: d.linear(x, rows) + d.weight(rows, 1), lambda: d.shows(d.linear(x, 6)) + d.weight(6)],
    )


@pattern
def merge_products(d, x):
    def products(count):
        return torch.cat([d.linear(x, 2 + n) + d.weight(2 + n) if n % 2 else d.linear(x, 4) for n in range(count)], 2)

    return Spellings(
        [lambda: products(2), lambda: products(d.among(3, 7, 8))],
        [lambda: torch.cat([d.linear(x), d.linear(-x)], 2), lambda: d.linear(d.linear(x))],
    )


@pattern
def add_norm(d, x):
    return Spellings(
        [lambda: rms_norm(d, x + x.tanh()), lambda: rms_norm(d, both := x + x.tanh()) - both],
        [lambda: rms_norm(d, x + d.weight(x.shape[-1])), lambda: rms_norm(d, x - x.tanh())],
    )


@pattern
def residual_epilogue(d, x):
    return Spellings(
        [lambda: x + d.linear(x), lambda: d.linear(x) + d.weight(x.shape[-1]) + x],
        [lambda: d.linear(x, 1) + x, lambda: (product := d.linear(x)) + product, lambda: x - d.linear(x)],
    )


@pattern
def product_chain(d, x):
    return Spellings(
        [lambda: (d.linear(x) * x).tanh(), lambda: convolved(d, x, 3, padding=1).relu() * 2],
        [lambda: d.shows(d.linear(x)).tanh(), lambda: d.linear(x, 1) * x],
    )


@pattern
def elementwise_chain(d, x):
    def long():
        y = x
        for _ in range(12):
            y = (y * 0.9 + x).sin()
        return y

    return Spellings(
        [lambda: (x * d.factors(x.shape[-1])).tanh() - x.abs(), long],
        [lambda: d.shows(x.tanh()).abs(), lambda: mean(x, 2).tanh() * x],
    )


@pattern
def norm_quant(d, x):
    return Spellings(
        [lambda: d.linear(rms_norm(d, x)), lambda: d.linear(rms_norm(d, d.shows(x + x.tanh())))],
        [lambda: d.linear(d.shows(rms_norm(d, x))), lambda: d.linear(-rms_norm(d, x))],
    )


@pattern
def gated_quant(d, x):
    def gated():
        return silu(d.linear(x)) * d.linear(x)

    return Spellings([lambda: d.linear(gated())], [lambda: d.linear(d.shows(gated())), lambda: d.linear(-gated())])
