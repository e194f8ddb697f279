"""What a command is pointed at, a checkpoint or a function that returns a graph, as graphs with sample inputs."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import resources

import numpy as np

from numerics.dtypes import Array, DType
from numerics.errors import ShimsError, whole
from numerics.formats import WeightFormat
from registry.graph import TensorGraph
from registry.node import Constant, Node, named
from registry.ops import ExpertLinear, Linear, Reshape
from shims.importing import blamed, imported, is_reference
from shims.models.model import Model, load
from shims.models.weights import encodable, reencoded
from shims.planner.chip import as_names
from shims.planner.plan import Plan, plan
from shims.protocol import Shim

SMALL_INTEGERS = 8
"""A random integer input lies below this, unless it is an index."""


def resolve(source: str, weights: str | None = None, rows: int | None = None, context: int | None = None) -> "Subject":
    """`source` is anything that `load` takes, or `module:function`."""
    rows = None if rows is None else whole("rows", rows, least=1)
    if os.path.lexists(source) or not is_reference(source):
        model = load(source, weights)
        return ModelSubject(source, rows, model, model.context(context))
    if context is not None:
        raise ShimsError(f"{source} is a graph, whose context cannot be set")
    format = None if weights is None else encodable(weights)
    graph = _built(source)
    if rows is not None and not (graph.rows and graph.rows.least <= rows <= graph.rows.most):
        takes = f"takes {graph.rows.least} to {graph.rows.most} rows" if graph.rows else "has no range of rows"
        raise ShimsError(f"{source} cannot run {rows} rows: it {takes}")
    return GraphSubject(source, rows, graph if format is None else _with_weights(graph, format))


@dataclass(frozen=True)
class Subject(ABC):
    name: str
    rows: int | None
    """As asked for."""

    @property
    @abstractmethod
    def graphs(self) -> Mapping[str, TensorGraph]: ...

    @abstractmethod
    def inputs(self, graph: TensorGraph, seed: int = 0) -> dict[str, Array]:
        """Sample inputs for one of the graphs, with the rows asked for, or else the most that it takes."""

    def plans(self, shim: Shim, held: Iterable[str] = ()) -> dict[str, Plan]:
        """A plan for each graph. They share weights and state."""
        plans: dict[str, Plan] = {}
        held = as_names(held)
        for name, graph in self.graphs.items():
            plans[name] = plan(graph, shim, held=held, share=next(iter(plans.values()), None))
        return plans


@dataclass(frozen=True)
class ModelSubject(Subject):
    """Its graphs are a decoder's two, `narrow` and `wide`, or the one for the rows asked for."""

    model: Model
    context: int

    @cached_property
    def graphs(self) -> Mapping[str, TensorGraph]:
        chunks = self.model.chunks(self.context)
        if self.rows is not None:
            chunks = {"narrow" if self.rows == 1 else "wide": self.rows}
        return {name: self.model.graph(rows, self.context) for name, rows in chunks.items()}

    def inputs(self, graph: TensorGraph, seed: int = 0) -> dict[str, Array]:
        places = np.arange(graph.inputs[0].type.size, dtype=np.int32)
        return {"tokens": sample_tokens(self.model, len(places), seed), "positions": places, "slots": places}


@dataclass(frozen=True)
class GraphSubject(Subject):
    """Its one graph is called `main`."""

    graph: TensorGraph

    @property
    def graphs(self) -> Mapping[str, TensorGraph]:
        return {"main": self.graph}

    def inputs(self, graph: TensorGraph, seed: int = 0) -> dict[str, Array]:
        random = np.random.default_rng(whole("seed", seed, least=0))
        rows, limits = self.rows or (graph.rows.most if graph.rows else 1), _index_limits(graph)

        def drawn(x: Node) -> Array:
            shape, dtype = x.type.at(rows), x.type.dtype
            if dtype.is_float:
                return np.asarray(random.standard_normal(shape), dtype.numpy)
            limit = 2 if dtype is DType.BOOL else min(limits.get(x, SMALL_INTEGERS), np.iinfo(dtype.numpy).max)
            return np.asarray(random.integers(max(limit, 1), size=shape), dtype.numpy)

        return {x.key: drawn(x) for x in graph.inputs}


def sample_text() -> str:
    """A short story in English, of about 600 tokens."""
    return resources.files("shims.models").joinpath("sample.txt").read_text("utf-8")


def sample_tokens(model: Model, count: int, seed: int = 0) -> Array:
    """The sample text, repeated as need be; random ids if the model has no tokenizer."""
    if model.tokenizer is None:
        return np.random.default_rng(seed).integers(model.config.vocab_size, size=count, dtype=np.int32)
    return np.resize(np.array(model.tokenizer.encode(sample_text()), np.int32), count)


def _built(reference: str) -> TensorGraph:
    found = imported(reference)
    with blamed(reference):
        graph = found() if callable(found) else found
    if not isinstance(graph, TensorGraph):
        raise ShimsError(f"{reference} gives a {type(graph).__name__}, not the TensorGraph that build() returns")
    return graph


def _with_weights(graph: TensorGraph, format: WeightFormat) -> TensorGraph:
    """With the weights of its products stored in `format`. Other tables, such as rotary angles, are left alone."""
    weights = (op.operands[1] for op in graph.ops if isinstance(op, Linear | ExpertLinear))
    matrices = {weight.tensor for weight in weights if isinstance(weight, Constant)}

    def stored(node: Node) -> Node:
        if not (isinstance(node, Constant) and node.tensor in matrices and node.type.dtype is DType.F32):
            return node
        with named(node.name):
            return Constant(reencoded(node.tensor, format), node.quant)

    return graph.rebuilt(stored)


def _index_limits(graph: TensorGraph) -> dict[Node, int]:
    limits: dict[Node, int] = {}
    for op in graph.ops:
        for index, size in op.indices().items():
            while isinstance(index, Reshape):
                index = index.x
            limits[index] = min(size, limits.get(index, size))
    return limits
