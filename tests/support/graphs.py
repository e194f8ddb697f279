"""Small graphs, and paper chips whose answers a test dictates."""

import numpy as np

from numerics import EXACT
from registry.analysis.reference import values_of
from shims import ClassId, Decompose, Fits, GraphBuilder, Native, plan

BASE = frozenset(map(ClassId, ["elementwise", "reduce", "product", "move", "gather", "scatter", "quantize"]))


class Scripted:
    """Native in the classes given, and exact. Each other argument overrides one of its answers."""

    def __init__(self, native=ClassId, answers=None, fits=None, activation=None, rules=(), contract=EXACT):
        self.answers = {cls: Native() if cls in set(native) else Decompose() for cls in ClassId} | (answers or {})
        self._fits, self._activation, self._rules, self._contract = fits, activation, rules, contract

    def name(self):
        return "scripted"

    def supports(self, cls):
        return self.answers[cls]

    def fits(self, op, g):
        return (self._fits and self._fits(op)) or Fits()

    def activation(self, consumer, operand, g):
        return self._activation and self._activation(consumer, operand)

    def rules(self):
        return self._rules

    def numerics(self):
        return self._contract


class Linked(Scripted):
    def __init__(self, link, **script):
        super().__init__(**script)
        self._link = link

    def link(self):
        return self._link


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def graph_of(function, **arrays):
    """The graph of `function(b, **inputs)`, with an input like each array. A single result is named y."""
    b = GraphBuilder()
    results = function(b, **{name: b.input(name, array.shape, array.dtype) for name, array in arrays.items()})
    return b.build(results if isinstance(results, dict) else {"y": results})


def evaluate(graph, inputs):
    """The graph's outputs, with no planning and every state at zero."""
    known = {x: np.asarray(inputs[x.key], x.type.dtype.numpy) for x in graph.inputs}
    sizes = (
        size for x in graph.inputs for dim, size in zip(x.type.shape, known[x].shape, strict=True) if dim == graph.rows
    )
    known |= {state: np.zeros(state.type.capacity, state.type.dtype.numpy) for state in graph.states}
    return dict(zip(graph.outputs, values_of(list(graph.outputs.values()), known, next(sizes, 1)), strict=True))


def meant(function, **arrays):
    return evaluate(graph_of(function, **arrays), arrays)["y"]


def planned(function, chip, **arrays):
    """The plan, once it has been seen to give what the graph means."""
    graph = graph_of(function, **arrays)
    made = plan(graph, chip)
    assert_same(made.run(arrays), evaluate(graph, arrays))
    return made


def assert_same(got, wanted):
    """Equal but for the order of float64 sums."""
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], rtol=1e-12, atol=1e-12, err_msg=name, strict=True)


def mnemonics(made):
    return [op.mnemonic for op in made.graph.ops]


def decided(made, subject):
    return [(each.outcome, each.reason) for each in made.decisions if each.subject == subject]
