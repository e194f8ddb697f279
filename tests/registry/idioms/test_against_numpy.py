"""Shapes, arithmetic, reductions, products and indexing."""

import itertools

import numpy as np
import pytest

from numerics import DType
from registry import idioms as ix
from registry.analysis.reference import values_of
from registry.ir import GraphError, RunError
from tests.support.idioms import doubles, integers, same, through

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X = doubles(2, 3, 4)
SIZES = [0, 1e-30, 1e-9, 1e-3, 0.3, 0.5, 0.999, 1, 1.5, 2, 2.5, 3, 8, 19, 21, 89, 1000, 1e20, np.inf]
AWKWARD = np.array([*SIZES, *np.negative(SIZES), np.nan])


def pairs(values, dtype):
    return [np.array(side, dtype) for side in zip(*itertools.product(values, repeat=2), strict=True)]


@pytest.mark.parametrize("x", [X, doubles(2, 0, 4)], ids=["full", "empty"])
@pytest.mark.parametrize(
    ("ours", "theirs", "args"),
    [
        (ix.transpose, np.transpose, ()),
        (ix.swapaxes, np.swapaxes, (0, -1)),
        (ix.moveaxis, np.moveaxis, (-1, 1)),
        (ix.unsqueeze, np.expand_dims, ((0, -1),)),
        (ix.tile, np.tile, ((2, 1, 3, 2),)),
        (ix.tile, np.tile, ((0,),)),
        (ix.repeat, np.repeat, (3, -2)),
        (ix.flip, np.flip, ((1, 2),)),
        (ix.roll, np.roll, (-5, 1)),
        (ix.tril, np.tril, (-1,)),
        (ix.triu, np.triu, (2,)),
        (ix.cumsum, np.cumsum, (1,)),
        (ix.cumprod, np.cumprod, (-1,)),
        (ix.reduce_sum, np.sum, ((0, 1),)),
        (ix.reduce_mean, np.mean, ((1, -1),)),
        (ix.reduce_prod, np.prod, (None,)),
        (ix.reduce_any, np.any, (1,)),
        (ix.reduce_all, np.all, (1,)),
        (ix.variance, np.var, ((0, 2),)),
        (ix.logsumexp, np.logaddexp.reduce, (1,)),
        (ix.reduce_max, lambda x, axes: x.max(axes, initial=-np.inf), ((0, 1),)),
        (ix.reduce_min, lambda x, axes: x.min(axes, initial=np.inf), ((),)),
        (ix.flatten, lambda x, _: x.reshape(2, x.size // 2), (1,)),
        (ix.sliced, lambda x, _, *edges: x[..., slice(*edges)], (2, 99, -99, -3)),
        (ix.select, lambda x, *_: x[-1], (0, -1)),
        (lambda x: ix.stack(ix.split(x, [2, 2], -1), 1), lambda x: np.stack(np.split(x, 2, -1), 1), ()),
    ],
)
def test_shapes_and_reductions(ours, theirs, args, x):
    same(through(ours, x, *args), theirs(x, *args))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name",
    "sign floor ceil trunc rint isnan isinf isfinite expm1 log1p log2 log10 exp2 sinh cosh tan "  # noqa: SIM905
    "asin acos atan asinh acosh atanh".split(),
)
def test_functions_of_awkward_values(name, dtype):
    x = AWKWARD.astype(dtype)
    theirs = getattr(np, name if hasattr(np, name) else f"arc{name[1:]}")
    same(through(getattr(ix, name), x), theirs(x), 3e-7 if dtype is np.float32 else 1e-12)


BOTH = [(name, name) for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "maximum")]
DIVISIONS = [(name, name) for name in ("fmod", "mod", "floor_divide")]


@pytest.mark.parametrize(("ours", "theirs"), [*BOTH, *DIVISIONS, ("power", "power"), ("atan2", "arctan2")])
def test_pairs_of_floats(ours, theirs):
    a, b = pairs([0.0, -0.0, 0.1, -0.5, 1, -1, 2, 3, -3, 7.5, np.inf, -np.inf, np.nan], np.float32)
    same(through(getattr(ix, ours), a, b), getattr(np, theirs)(a, b))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [*BOTH, *DIVISIONS, ("xor", "bitwise_xor"), ("shift_left", "left_shift"), ("shift_right", "right_shift")],
)
def test_pairs_of_integers(ours, theirs, dtype):
    limits = np.iinfo(dtype)
    a, b = pairs([n for n in (limits.min, -7, -1, 0, 1, 2, 7, 8, 62, 63, 64, limits.max) if n >= limits.min], dtype)
    same(through(getattr(ix, ours), a, b), getattr(np, theirs)(a, b))


@pytest.mark.parametrize(("ours", "theirs"), [*BOTH, ("xor", "logical_xor")])
def test_pairs_of_bools(ours, theirs):
    a, b = pairs([False, True], bool)
    same(through(getattr(ix, ours), a, b), getattr(np, theirs)(a, b))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 13, 0.5, -0.5, -1, -2, -3, 1.7, 65])
def test_constant_powers(exponent):
    x = np.array([0, 0.3, -0.3, 2, -2, np.inf, np.nan], np.float32)
    same(through(ix.power, x, exponent), x**exponent)


def test_f32_stays_f32_and_whole_results_whole():
    """Chips refuse f64, and the meaning would hide a rounding, so each step is rounded here."""

    def in_f32(idiom, *arrays):
        def rounded(op, operands, rows):
            assert op.type.dtype is not DType.F64
            return [op.type.dtype.round(y) if op.type.dtype.is_float else y for y in op.evaluate(operands, rows)]

        return values_of([idiom(*(ix.constant(x, DType.F32) for x in arrays))], {}, compute=rounded)[0]

    a, b = (np.exp(doubles(2000, seed=n) * 2).astype(np.float32) for n in (0, 1))
    np.testing.assert_array_equal(in_f32(ix.fmod, a, b), np.fmod(a, b))
    far = np.ldexp(a, 30)
    np.testing.assert_array_equal(in_f32(ix.fmod, far, b), np.fmod(far, b))
    wide, narrow = np.random.default_rng(0).integers(1, 0x7F800000, (2, 20000), np.int32).view(np.float32)  # any float
    np.testing.assert_array_equal(in_f32(ix.fmod, wide, narrow), np.fmod(wide, narrow))
    np.testing.assert_allclose(in_f32(ix.floor_divide, far, b), far // b, 2.0**-22)
    np.testing.assert_array_equal(
        in_f32(ix.mod, [1, -1, 6e6], [0.1, 0.1, 7]), np.float32([1, -1, 6e6]) % np.float32([0.1, 0.1, 7])
    )
    counts = np.arange(-100, 100)
    np.testing.assert_array_equal(in_f32(ix.exp2, counts), 2.0**counts)
    np.testing.assert_array_equal(in_f32(ix.log2, 2.0**counts), counts)
    np.testing.assert_array_equal(in_f32(ix.power, [2, -3, 10], [24, 5, 7]), [2**24, -243, 10**7])
    x, exponent = np.float32([1e13, -3e13, 1e10, 20, np.inf]), np.float32([-3, -3, -4.2, -31, -3])
    np.testing.assert_allclose(in_f32(ix.power, x, exponent), x**exponent, 2e-5, 2.0**-149)


def test_powers_of_integers_are_exact():
    x, exponent = np.array([2, 3, -3, -1, -1, 0, 1, 5, -1]), np.array([62, 39, 5, 1001, 1000, 0, -4, -1, -3])
    same(through(ix.power, x, exponent), [2**62, 3**39, -243, -1, 1, 1, 1, 0, -1])
    same(through(ix.power, np.array([2, 10, 9]), np.array([3, 15, 0.5])), [8, 10**15, 3])


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_searches_break_ties_as_asked(dtype):
    x = integers(4, 9, low=0, high=2, dtype=dtype)
    same(through(ix.argmax, x, 1), x.argmax(1))
    same(through(ix.argmin, x, 0, keepdims=True), x.argmin(0, keepdims=True))
    same(through(ix.argmax, x, 1, last=True), 8 - x[:, ::-1].argmax(1))
    same(through(ix.argmin, np.array([1, np.nan, 0]), 0), np.int64(1))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [0, 3, 7])
@pytest.mark.parametrize(
    "x",
    [
        doubles(7, 2),
        integers(7, 2, dtype=np.int8),
        integers(7, 2, dtype=np.int32) + (1 << 30),
        integers(7, 2) + (integers(7, 1) << 58),
    ],
)
def test_top_k(x, k, largest):
    values, places = through(ix.top_k, x, k, 0, largest)
    same(places, np.argsort(-x if largest else x, 0, kind="stable")[:k])
    same(values, np.take_along_axis(x, places, 0))


def test_running_totals():
    same(through(ix.cumsum, np.arange(1, 6), 0, exclusive=True, reverse=True), [14, 12, 9, 5, 0])
    same(through(ix.cumsum, np.array([1, 2, np.inf, 3, np.nan]), 0), [1, 3, np.inf, np.inf, np.nan])


@pytest.mark.parametrize("make", [doubles, integers])
@pytest.mark.parametrize("shapes", [([3], [3]), ([3], [2, 3, 4]), ([2, 1, 5, 3], [4, 3, 2]), ([2, 0], [0, 3])])
def test_matmul(shapes, make):
    a, b = (make(*shape) for shape in shapes)
    same(through(ix.matmul, a, b), a @ b)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij, bjk -> bki", [(2, 3, 4), (2, 4, 5)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("iii", [(3, 3, 3)]),
        ("ba,c", [(2, 3), (4,)]),
        ("i...j,...j", [(2, 1, 4), (5, 3, 4)]),
        ("ab,bc,cd,e->a", [(2, 3), (3, 4), (4, 5), (2,)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [doubles(*shape) for shape in shapes]
    same(through(ix.einsum, equation, *operands), np.einsum(equation, *operands))


ROWS, COLUMNS = np.array([[1], [-2]]), np.array([0, -1, 0])


@pytest.mark.parametrize("indices", [[ROWS], [None, ROWS, COLUMNS], [ROWS, None, COLUMNS], [None, None, COLUMNS[:0]]])
def test_advanced_indexing(indices):
    key = tuple(slice(None) if index is None else index for index in indices)
    same(through(ix.index, X, indices), X[key])
    updates, written = doubles(*X[key].shape, seed=1), X.copy()
    written[key] = updates
    same(through(ix.index_put, X, indices, updates), written)
    for combine, ufunc in {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}.items():
        ufunc.at(written := X.copy(), key, updates)
        same(through(ix.index_put, X, indices, updates, combine), written)


def test_other_ways_to_index():
    same(through(ix.take, X, ROWS, -1), X.take(ROWS, -1))
    same(through(lambda x: ix.take(x, ix.constant([-1]), 1), X), X[:, -1:])
    places = integers(2, 5, 4, low=-3, high=2)
    same(through(ix.take_along_axis, X, places, 1), np.take_along_axis(X, places, 1))
    same(through(ix.gather_nd, X, np.array([[2, -1], [0, 1]]), 1), X[[0, 1], [2, 0], [-1, 1]])
    same(through(ix.one_hot, np.array([0, -1, 3, -4]), 3, 0), np.array([[1, 0, 0, 0], [0] * 4, [0, 1, 0, 0]], bool))
    np.add.at(counts := np.zeros(3, np.int64), places.ravel(), 1)
    same(through(ix.scatter_along_axis, counts * 0, places.ravel(), np.ones(50, np.int64), 0, "sum"), counts)
    for step in 1, 2:
        (written := X.copy())[..., 1::step] = 7
        same(through(ix.put_slice, X, np.array(7.0), -1, 1, None, step), written)


@pytest.mark.parametrize("column", [4, -5])
def test_an_index_outside_its_own_axis_fails_the_run(column):
    with pytest.raises(RunError, match=f"the index {column} is out of range"):
        through(ix.index, X, [None, np.array([1]), np.array([column])])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(mode):
    same(through(ix.pad, X, [(0, 1), (2, 7), (3, -1)], mode), np.pad(X[..., :-1], [(0, 1), (2, 7), (3, 0)], mode))


def test_constants_keep_their_dtype():
    same(through(ix.constant, (1.5, 2), DType.F16), np.array([1.5, 2], np.float16))
    same(through(ix.arange, 10, 3, -3, DType.I32), np.array([10, 7, 4], np.int32))
    same(through(ix.arange, 0, 1, 0.3, DType.F64), np.arange(0, 1, 0.3))
    assert ix.known(ix.full([2], 3, DType.I8) * 2).tolist() == [6, 6]
    assert ix.known(ix.reduce_sum(ix.constant(np.ones(5000)))) is None


@pytest.mark.parametrize(
    ("idiom", "args", "message"),
    [
        (ix.reduce_sum, (X, 3), "no axis 3"),
        (ix.flip, (X, (0, -3)), "twice"),
        (ix.squeeze, (X, 0), "size 1"),
        (ix.split, (X, (1, 1), 1), "cannot split"),
        (ix.matmul, (X, X), "inner sizes"),
        (ix.einsum, ("ij", X), "does not fit"),
        (ix.take, (X, X), "integers"),
        (ix.pad, (X, ((0, 0),) * 3, "mirror"), "unknown padding mode"),
        (ix.scatter_nd, (np.zeros(2), np.zeros((2, 1), int), np.zeros(2), "mean"), "the kinds are sum, prod"),
    ],
)
def test_bad_arguments_are_named(idiom, args, message):
    with pytest.raises(GraphError, match=message):
        through(idiom, *args)


@pytest.mark.parametrize("b_shape", [(5, 4), (2, 5, 4)])
def test_integer_products_are_exact(b_shape):
    a, b = integers(2, 3, 5, low=0, high=255, dtype=np.uint8), integers(*b_shape, low=-128, high=127, dtype=np.int8)
    a_zero, b_zero = np.array([3, 200, 128], np.uint8), np.array([-128, 0, 5, 127], np.int8)
    same(through(ix.int_matmul, a, b, a_zero, b_zero), (a.astype("i4") - a_zero[:, None]) @ (b.astype("i4") - b_zero))
    b, b_zero = b.view(np.uint8), b_zero.view(np.uint8)
    same(through(ix.int_matmul, a, b, None, b_zero), a @ (b.astype("i4") - b_zero))


def test_quantizing_rounds_to_even_and_saturates():
    x, scale, zero = np.array([[1, 3, 999], [-999, 5, 0]], "f4"), np.array([2, 10], "f4"), np.array([1, -3], "i1")
    codes = through(ix.quantize, x, scale, zero, DType.I8, axis=0)
    same(codes, np.array([[1, 3, 127], [-103, -3, -3]], "i1"))
    same(through(ix.dequantize, codes, scale, zero, axis=0), np.array([[0, 4, 252], [-1000, 0, 0]], "f4"))
    blocks = np.array([[1, 2], [3, 4]], "f4")
    same(through(ix.dequantize, np.ones((2, 3), "u1"), blocks, None, 1, 2), blocks[:, [0, 0, 1]])
    codes, scale, zero = through(ix.dynamic_quantize, np.array([-52, 0, 102, 458], "f4"))
    assert (codes.tolist(), scale, zero) == ([0, 26, 77, 255], 2, 26)
    assert [y.tolist() for y in through(ix.dynamic_quantize, np.zeros(2, "f4"))] == [[0, 0], 1, 0]


def test_fmod_of_any_two_doubles_is_exact():
    a, b = np.random.default_rng(0).integers(1, 0x7FF << 52, (2, 2000)).view(np.float64)
    same(through(ix.fmod, -a, b), np.fmod(-a, b), rtol=0)
