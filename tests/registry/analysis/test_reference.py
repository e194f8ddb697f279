"""Each op's reference semantics, against torch and NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from shims import GraphBuilder, Rows, RunError, ops
from tests.support.graphs import evaluate, meant, normal

AWKWARD = np.float32([0, -0.0, 1, -1, 0.3, -7.5, 1e-30, 800, -800, np.inf, -np.inf, np.nan])
TORCH = {
    ops.Add: torch.add,
    ops.Sub: torch.sub,
    ops.Mul: torch.mul,
    ops.Div: torch.div,
    ops.Maximum: torch.maximum,
    ops.Minimum: torch.minimum,
    ops.Less: torch.lt,
    ops.Equal: torch.eq,
    ops.Neg: torch.neg,
    ops.Abs: torch.abs,
    ops.Exp: torch.exp,
    ops.Log: torch.log,
    ops.Sqrt: torch.sqrt,
    ops.Tanh: torch.tanh,
    ops.Sigmoid: torch.sigmoid,
    ops.Erf: torch.erf,
    ops.Erfc: torch.erfc,
    ops.Sin: torch.sin,
    ops.Cos: torch.cos,
    ops.Floor: torch.floor,
    ops.Round: torch.round,
}


def double(array):
    return torch.from_numpy(np.float64(array))


def close(got, wanted):
    np.testing.assert_allclose(got, np.asarray(wanted), rtol=1e-12, atol=1e-14, strict=True)


@pytest.mark.parametrize("op", TORCH)
def test_elementwise(op):
    arrays = dict(zip("xy", [AWKWARD, AWKWARD[:, None]][: len(op.__match_args__)], strict=False))
    close(meant(lambda b, **values: op(*values.values()), **arrays), TORCH[op](*map(double, arrays.values())))


def test_logic():
    p, q = np.array([[True], [False]]), np.array([True, False])
    got = meant(lambda b, p, q: b.where(ops.Or(ops.And(p, q), ops.Not(q)), 2.0, -1.0), p=p, q=q)
    close(got, np.where(p & q | ~q, 2.0, -1.0))


def test_integers_are_exact_and_wrap_around():
    assert meant(lambda b, x: x + 1, x=np.int64([2**62, 2**63 - 1])).tolist() == [2**62 + 1, -(2**63)]
    assert meant(lambda b, x: b.reduce(x, "sum"), x=np.int8([100, 100])).tolist() == [-56]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64])
def test_a_cast_to_integers_truncates_and_saturates(dtype):
    x, limits = np.float32([2.9, -2.9, 1e30, -1e30, np.inf, np.nan]), np.iinfo(dtype)
    wanted = [2, max(-2, limits.min), limits.max, limits.min, limits.max, 0]
    assert meant(lambda b, x: b.cast(x, dtype), x=x).tolist() == wanted


@pytest.mark.parametrize(("ours", "theirs"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_cast_to_floats_rounds_to_nearest(ours, theirs):
    x = np.concatenate([normal(200), AWKWARD, np.float32([70_000, 1 + 2**-8, 1 + 2**-11])])
    np.testing.assert_array_equal(meant(lambda b, x: b.cast(x, ours), x=x), torch.from_numpy(x).to(theirs).double())


@pytest.mark.parametrize("kind", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_reduce(kind, axis):
    x = normal(3, 1, 5)
    oracle = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[kind]
    close(meant(lambda b, x: b.reduce(x, kind, axis), x=x), oracle(double(x), axis, keepdim=True))


@pytest.mark.parametrize(("rows", "n", "k"), [((), 3, 5), ((2, 3), 4, 1), ((0,), 3, 2), ((2,), 3, 0), ((2,), 700, 400)])
def test_linear(rows, n, k):
    x, w, bias = normal(*rows, k, seed=1), normal(n, k), normal(n)
    got = meant(lambda b, x, w, bias: b.linear(x, w, bias), x=x, w=w, bias=bias)
    np.testing.assert_allclose(got, F.linear(double(x), double(w), double(bias)).numpy(), 0, 1e-12, strict=True)


def test_matmul_broadcasts_its_leading_axes():
    x, y = normal(2, 1, 3, 4), normal(5, 4, 2)
    close(meant(lambda b, x, y: b.matmul(x, y), x=x, y=y), double(x) @ double(y))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda b, x: b.reshape(x, (4, -1)), lambda x: x.reshape(4, -1)),
        (lambda b, x: b.transpose(x, (-1, 0, 1)), lambda x: x.transpose(2, 0, 1)),
        (lambda b, x: b.slice(x, -1, 1, None, 2), lambda x: x[..., 1::2]),
        (lambda b, x: b.slice(x, 1, step=-1), lambda x: x[:, ::-1]),
        (lambda b, x: b.slice(x, 1, -2, 99), lambda x: x[:, -2:99]),
        (lambda b, x: b.slice(x, 0, 2, 1), lambda x: x[2:1]),
        (lambda b, x: b.concat([x, -x, x], 1), lambda x: np.concatenate([x, -x, x], 1)),
        (lambda b, x: b.broadcast(x, (5, 2, 3, 4)), lambda x: np.broadcast_to(x, (5, 2, 3, 4))),
        (lambda b, x: b.last_row(x), lambda x: x[-1:]),
        (lambda b, x: b.gather(x, b.constant([[1], [0]])), lambda x: x[[[1], [0]]]),
    ],
)
def test_moves(ours, theirs):
    x = normal(2, 3, 4)
    close(meant(ours, x=x), theirs(np.float64(x)))


def test_the_last_of_two_equal_indices_wins_a_scatter():
    arrays = {"target": np.int32([1, 2, 3]), "index": np.int32([2, 0, 2]), "rows": np.int32([7, 8, 9])}
    assert meant(lambda b, **values: b.scatter(**values), **arrays).tolist() == [8, 2, 9]
    assert arrays["target"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range(index):
    with pytest.raises(RunError, match=f"gather: the index {index} is out of range"):
        meant(lambda b, x, i: b.gather(x, i), x=normal(3), i=np.int32([0, index]))


@pytest.mark.parametrize(
    ("kind", "oracle"),
    [("silu", F.silu), ("relu", F.relu), ("gelu", F.gelu), ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))],
)
def test_activations(kind, oracle):
    x = np.concatenate([3 * normal(50), np.float32([0, 800, -800, np.nan])])
    close(meant(lambda b, x: b.activate(x, kind), x=x), oracle(double(x)))


@pytest.mark.parametrize("axis", [0, -1])
def test_softmax(axis):
    x = np.float32([[1000, 999, -np.inf], [-np.inf] * 3, [0, 1, 2]])
    close(meant(lambda b, x: b.softmax(x, axis), x=x), F.softmax(double(x), axis))


def test_rms_norm():
    x, gain = normal(2, 3, 7), normal(7)
    got = meant(lambda b, x, gain: b.rms_norm(x, gain, 0.01), x=x, gain=gain)
    close(got, F.rms_norm(double(x), (7,), double(gain), 0.01))


def test_rotation_is_a_complex_product():
    x, cos, sin = normal(3, 2, 8), normal(3, 4), normal(3, 4, seed=1)
    turned = (np.float64(x[..., :4]) + 1j * x[..., 4:]) * (np.float64(cos) + 1j * sin)[:, None]
    got = meant(lambda b, x, cos, sin: b.rotate(x, cos, sin), x=x, cos=cos, sin=sin)
    close(got, np.concatenate([turned.real, turned.imag], -1))


@pytest.mark.parametrize(
    ("start", "stop", "masking"),
    [
        ([0, 0], [1, 2], {"is_causal": True}),
        ([0, 0], [4, 5], {"attn_mask": torch.ones(2, 5).tril(3).bool()}),
        ([1, 3], [3, 3], {"attn_mask": torch.tensor([[0, 1, 1, 0, 0], [0, 0, 0, 0, 0]]).bool()}),
        ([-3, 0], [5, 99], {}),
    ],
    ids=["top-left", "bottom-right", "a window and a masked row", "past both ends"],
)
def test_two_queries_on_five_keys(start, stop, masking):
    q, k, v = normal(2, 6, 4), normal(5, 2, 4), normal(5, 2, 3)
    got = meant(lambda b, **x: b.attention(*x.values()), q=q, k=k, v=v, start=np.int32(start), stop=np.int32(stop))
    by_head = (double(x).transpose(0, 1) for x in (q, k, v))
    close(got, F.scaled_dot_product_attention(*by_head, enable_gqa=True, **masking).transpose(0, 1))


def test_the_row_count_comes_from_the_inputs():
    b, rows = GraphBuilder(), Rows(1, 8)
    graph = b.build({"y": b.broadcast(b.reshape(b.input("x", (rows, 6)), (-1, 2, 3)), (2, rows, 2, 3))})
    x = normal(5, 6)
    close(evaluate(graph, {"x": x})["y"], np.float64([x.reshape(5, 2, 3)] * 2))
