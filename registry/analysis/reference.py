"""Values by the reference semantics: floats in float64, integers exactly."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np

from numerics import Array
from registry.ir import Computed, Node, TensorGraph, Value
from registry.ir.op import constant_values, interpret
from registry.ir.unit import exact
from registry.ops import Op

Compute: TypeAlias = Callable[[Op, Sequence[Array], int], Sequence[Array]]
"""(op, its operands' values, the row count) to its results' values"""


def values_of(
    wanted: Sequence[Value], known: Mapping[Node, Array], rows: int = 1, compute: Compute = Computed.evaluate
) -> tuple[Array, ...]:
    """Compute some values from known ones and constants."""
    values = interpret(wanted, known, lambda op, operands: compute(cast(Op, op), operands, rows), constant_values)
    return tuple(exact(array, value.type.dtype) for array, value in zip(values, wanted, strict=True))


def evaluate(graph: TensorGraph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The graph's outputs, with no planning and every state at zero."""
    known: dict[Node, Array] = {x: np.asarray(inputs[x.key], x.type.dtype.numpy) for x in graph.inputs}
    sizes = (
        size for x in graph.inputs for dim, size in zip(x.type.shape, known[x].shape, strict=True) if dim == graph.rows
    )
    known |= {state: np.zeros(state.type.capacity, state.type.dtype.numpy) for state in graph.states}
    return dict(zip(graph.outputs, values_of(list(graph.outputs.values()), known, next(sizes, 1)), strict=True))
