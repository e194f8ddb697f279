"""Running an idiom on arrays, through the meaning."""

import numpy as np

from shims import GraphBuilder
from tests.support.graphs import evaluate


def through(idiom, *args, **kwargs):
    """What the idiom gives, with a graph input for each array among its arguments, also inside lists."""
    b, arrays = GraphBuilder(), {}

    def value(given):
        if isinstance(given, list):
            return [value(item) for item in given]
        if not isinstance(given, np.ndarray):
            return given
        arrays[name := str(len(arrays))] = given
        return b.input(name, given.shape, given.dtype)

    built = idiom(*map(value, args), **kwargs)
    results = list(built) if isinstance(built, tuple | list) else [built]
    found = evaluate(b.build({str(n): result for n, result in enumerate(results)}), arrays).values()
    with np.errstate(over="ignore"):
        typed = [np.asarray(y, result.type.dtype.numpy) for y, result in zip(found, results, strict=True)]
    assert [y.shape for y in typed] == [result.type.shape for result in results]
    return typed if isinstance(built, tuple | list) else typed[0]


def same(ours, theirs, rtol=1e-6, atol=0.0):
    """In shape, dtype and values; exactly for all but floats."""
    theirs = np.asarray(theirs)
    if theirs.dtype.kind == "f":
        np.testing.assert_allclose(ours, theirs, rtol, atol, strict=True)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def doubles(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def integers(*shape, low=-9, high=9, dtype=np.int64):
    return np.asarray(np.random.default_rng([1, *shape]).integers(low, high, shape, endpoint=True), dtype)
