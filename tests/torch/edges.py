"""Calls that `torch.compile` and the device must both get right: a function, and then its arguments."""

from math import inf, nan

import torch
import torch.nn.functional as F
from torch import tensor

from shims import Contract
from tests.support.paper import Paper


def in_f32():
    return Paper(Contract(name="F32"))


def counting(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)


def infinite_corner(*shape):
    return counting(*shape).put(tensor(0), tensor(inf))


def orders(x):
    ranked = x.sort(stable=True), x.sort(stable=True, descending=True)
    return *map(tuple, ranked), x.topk(1).values, x.topk(7, largest=False).values


BESIDE_POWERS = tensor([2.0**19 + 1, 2.0**19, 2.0**19 - 1, 2.0**-149, 1e5 + 1, 1e5, 1e5 - 1, 1e-3, 3e38, 0, inf])
SAME = {
    "logarithms": (lambda x: (x.log2().ceil(), x.log2().floor(), x.log10().ceil(), x.log10().floor()), BESIDE_POWERS),
    "float8": (lambda x: x.to(torch.float8_e4m3fn).float(), tensor([470, -1e9, inf, nan, 3])),
    "deviation": (
        lambda x: (x.std(1), *torch.std_mean(x, 1, keepdim=True)),
        counting(3) * tensor([[1e30], [1], [1e-30]]),
    ),
    "far remainders": (lambda a, b: (a.fmod(2), a.fmod(b), a % b), tensor([1e14, -3.4e38, 3e38]), tensor([7, 1e35, 3])),
    "a number among halves": (lambda x: (x % 1.7, x.fmod(1.7), x + 1.7, x * 1.7), tensor([-1.703125]).bfloat16()),
    "far shifts": (torch.ldexp, tensor([1e-45, 3e38, 0]), tensor([276, -276, 999])),
    "nothing divided by zero": (torch.floor_divide, torch.ones(0, 2, dtype=torch.int64), tensor([0, 1])),
    "order of NaN": (orders, tensor([inf, nan, 1, inf, -inf, nan, 3e38, 1])),
    "transposed convolution": (
        lambda x, *weights: [F.conv_transpose2d(x, w, stride=stride) for w in weights for stride in (1, 2)],
        *(counting(1, 1, 3, 3), infinite_corner(1, 2, 3, 3), infinite_corner(1, 1, 4, 4)),
    ),
    "nearest": (
        lambda *images: [F.interpolate(x, scale_factor=scale) for x in images for scale in (1.009, 1.05, 2.05)],
        *(counting(1, 1, 16, 16), counting(1, 1, 100, 40), counting(1, 1, 16)),
    ),
    "integer pool": (lambda x: F.avg_pool2d(x, 2), counting(1, 4, 4).long() - 9),
    "narrow casts": (lambda x: (x.byte(), x.char(), x.short()), tensor([-1.5, 300, 70000])),
    "powers": (
        lambda x, n: (x**n, 2**n, torch.ldexp(x, n.int() * 4)),
        tensor([9.7, 0.3, -2]),
        tensor([9.4, -30.5, -3]),
    ),
    "outside a grid": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        *(infinite_corner(1, 2, 3, 3), tensor([[[[-3, -3], [1, 1], [-0.5, -0.5]]]])),
    ),
    "integers spaced": (
        lambda start: [torch.linspace(each, 1, 50, dtype=torch.int32) for each in (4.3, 1e9 + 7, start)],
        tensor(4.3),
    ),
    "integers counted from fractions": (
        lambda x: [x + torch.arange(-0.9, 7.1, 2.5, dtype=each) for each in (torch.uint8, torch.int32, torch.int64)],
        tensor([0]),
    ),
    "an image of bytes resized": (
        lambda x: [F.interpolate(x, (9, 4), mode=mode) for mode in ("bilinear", "bicubic")],
        (counting(1, 2, 5, 7).sin() * 127 + 128).byte(),
    ),
    "padded labels": (
        lambda x, labels: [F.multilabel_margin_loss(x, labels, reduction=how) for how in ("none", "mean", "sum")],
        *(counting(2, 4).sin(), tensor([[3, 0, -1, 1], [1, -1, -1, -1]])),
    ),
}

_AT_MINUS_ONE = counting(3), tensor([-1])
_BY_ZERO = tensor([4, 5]), tensor([2, 0])
RAISING = {
    "gather": (lambda x, at: x.gather(0, at), *_AT_MINUS_ONE),
    "scatter": (lambda x, at: x.scatter(0, at, 2), *_AT_MINUS_ONE),
    "scatter_reduce": (lambda x, at: x.scatter_reduce(0, at, x, "amax"), *_AT_MINUS_ONE),
    "index_add": (lambda x, at: x.index_add(0, at, x[:1]), *_AT_MINUS_ONE),
    "index_copy": (lambda x, at: x.index_copy(0, at, x[:1]), *_AT_MINUS_ONE),
    "nll_loss": (lambda x, at: F.nll_loss(x[None], at), *_AT_MINUS_ONE),
    "floor_divide": (lambda a, b: a // b, *_BY_ZERO),
    "truncated": (lambda a, b: a.div(b, rounding_mode="trunc"), *_BY_ZERO),
    "remainder": (lambda a, b: a % b, *_BY_ZERO),
    "fmod": (lambda a, b: a.fmod(0), *_BY_ZERO),
}
