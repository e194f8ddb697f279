"""Attention with a mask, against torch; and its bound, against attention that is wrong."""

import numpy as np
import pytest
import torch.nn.functional as F

from registry.analysis.verdict import judge
from shims import Contract, ops
from tests.registry.analysis.test_reference import close, double
from tests.support.graphs import graph_of, meant, normal

MASK = normal(2, 1, 3, 5)
MASK[0, 0, 1], MASK[1, 0, :, 3], MASK[1, 0, :, 4] = -np.inf, -np.inf, np.finfo(np.float32).min
ARRAYS = {"q": normal(2, 3, 4, 8), "k": normal(2, 5, 2, 8), "v": normal(2, 5, 2, 6)}


def by_torch(mask=None, causal=False, scale=0.3, cast=lambda x: x):
    q, k, v = (cast(double(x)).transpose(1, 2) for x in ARRAYS.values())
    mask = None if mask is None else cast(double(mask))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True).transpose(1, 2)


def masked(b, q, k, v, mask=None, **kind):
    return ops.MaskedAttention(q, k, v, mask, 0.3, **kind)


def test_a_mask_is_added_and_a_row_that_sees_nothing_gives_zeros():
    got = meant(masked, **ARRAYS, mask=MASK)
    close(got, by_torch(MASK, scale=float(np.float32(0.3))))
    assert not got[0, 1].any()


def test_unless_it_is_safe_such_a_row_gives_nan():
    got = meant(lambda b, **given: masked(b, **given, safe=False), **ARRAYS, mask=MASK)
    assert np.isnan(got[0, 1]).all() and np.isnan(got).sum() == got[0, 1].size


def test_causal_aligns_top_left():
    got = meant(lambda b, **given: masked(b, **given, causal=True), **ARRAYS)
    close(got, by_torch(causal=True, scale=float(np.float32(0.3))))


@pytest.mark.parametrize(
    ("result", "within"),
    [
        (lambda: by_torch(MASK, cast=lambda x: x.float()), True),
        (lambda: by_torch(MASK, scale=0.3003), False),
        (lambda: by_torch(np.where(np.isinf(MASK), -8, MASK)), False),
        (lambda: by_torch(MASK).half(), False),
    ],
    ids=["f32", "another scale", "a leaking mask", "f16"],
)
def test_the_bound_tells_f32_from_a_fault(result, within):
    (op,) = graph_of(masked, **ARRAYS, mask=MASK).ops
    assert judge(op, [*ARRAYS.values(), MASK], [result().double().numpy()], 1, Contract(name="F32")).within == within
