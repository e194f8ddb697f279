"""Preparing a graph, and seeing that its meaning is kept."""

import numpy as np

from registry import idioms as ix
from shims.planner.chip import Chip
from shims.planner.prepare import prepare
from tests.support.graphs import Scripted, evaluate, graph_of, normal


def weight(*shape, seed=1):
    return ix.constant(normal(*shape, seed=seed))


def spoiled(array, value):
    """With `value` at one place, so that other rows keep their numbers."""
    array = array.copy()
    array.flat[array.size // 3] = value
    return array


def prepared(function, **arrays):
    """The ops left of `function(**inputs)`, but for reshapes. They give what it gives, on NaN and infinity too."""
    graph = graph_of(lambda b, **inputs: function(**inputs), **arrays)
    rewritten = prepare(graph, Chip(Scripted()), [])
    floats = [name for name, array in arrays.items() if array.dtype.kind == "f"]
    awkward = [{name: spoiled(arrays[name], value)} for name in floats for value in (np.nan, np.inf, -np.inf)]
    for change in [{}, *awkward]:
        got, wanted = (evaluate(each, arrays | change) for each in (rewritten, graph))
        for name in wanted:  # a folded constant is rounded to f32
            np.testing.assert_allclose(got[name], wanted[name], rtol=1e-6, atol=1e-5, strict=True)
    return " ".join(op.mnemonic for op in rewritten.ops if op.mnemonic != "reshape")
