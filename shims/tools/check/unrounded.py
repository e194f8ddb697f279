"""A graph run in float64 with nothing quantized, cast or kept narrow: what drift is measured from."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from numerics import Array
from registry import ops
from registry.analysis.reference import values_of
from registry.ir import Node, TensorGraph
from registry.ir.unit import exact
from registry.ops import Op


def unrounded(op: Op, operands: Sequence[Array], rows: int) -> tuple[Array, ...]:
    if isinstance(op, ops.Fused):
        return values_of(op.parts(), dict(zip(op.operands, operands, strict=True)), rows, unrounded)
    if isinstance(op, ops.Quantize | ops.Cast) and op.type.dtype.is_float:
        return (exact(operands[0], op.type.dtype),)
    return op.evaluate(operands, rows)


def outputs(graph: TensorGraph, inputs: Mapping[str, Array], rows: int) -> dict[str, Array]:
    """With every state at zero."""
    known: dict[Node, Array] = {x: inputs[x.key] for x in graph.inputs}
    known |= {state: np.zeros(state.type.capacity, state.type.dtype.numpy) for state in graph.states}
    return dict(zip(graph.outputs, values_of(list(graph.outputs.values()), known, rows, unrounded), strict=True))


def drift(got: Array, wanted: Array) -> float:
    """|got - wanted| / |wanted| in the 2-norm. It is infinite if they differ in where they are finite."""
    got, wanted = np.asarray(got, np.float64).ravel(), np.asarray(wanted, np.float64).ravel()
    finite = np.isfinite(wanted)
    if (finite != np.isfinite(got)).any():
        return math.inf
    if not finite.all():
        got, wanted = got[finite], wanted[finite]
    with np.errstate(all="ignore"):
        unit = np.abs(wanted).max(initial=0) or 1.0
        distance = np.linalg.norm((got - wanted) / unit)
        return float(distance / np.linalg.norm(wanted / unit)) if distance else 0.0
