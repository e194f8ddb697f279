"""Ranges that follow from a model's own scales, for the steps inside ops that its quantizer saw as one."""

from itertools import product
from typing import TypeAlias

import numpy as np

from registry import ops
from registry.ir import Node, TensorGraph, Value
from registry.rewrites.graph import RuleGraph
from registry.rewrites.matching import LARGEST_TABLE
from shims.calibration import Calibrated
from shims.calibration.ranges import NARROWEST, WIDEST
from shims.planner.prepare.integer.grids import grid_of
from shims.planner.prepare.integer.patterns.selections import Selection

Arithmetic: TypeAlias = ops.Add | ops.Sub | ops.Mul
"""Their extremes are met at those of their operands. An activation lies between its operand and zero."""


def worst_cases(graph: TensorGraph) -> dict[Value, Calibrated]:
    """Of sums and products of dequantized values and constants. Such a range is loose, so it has 16 bits."""
    g, ranges = RuleGraph(graph), dict[Node, tuple[float, float]]()

    def range_of(x: Value) -> tuple[float, float] | None:
        values = g.values(x, LARGEST_TABLE) if x in g.constants else None
        return ranges.get(x) if values is None else (float(values.min(initial=0)), float(values.max(initial=0)))

    for op in (op for op in graph.ops if op not in g.constants and op.types[0].dtype.is_float):
        reached: list[float] = []
        if isinstance(op, ops.DequantizeLinear):
            if g.constants.issuperset(op.operands[1:]) and (grid := grid_of(op)):
                reached = grid.decode(grid.limits).tolist()
        elif isinstance(op, Arithmetic | Selection | ops.Activate) and any(x in ranges for x in op.operands):
            found = [range_of(x) for x in op.operands if x.type.dtype.is_float]
            if len(ends := list(filter(None, found))) < len(found):
                continue
            if isinstance(op, Arithmetic):
                reached = [float(np.asarray(op.reference(list(map(np.array, pair)), 1))) for pair in product(*ends)]
            else:
                reached = [end * _terms(op) for pair in ends for end in pair]
        if reached and NARROWEST <= max(map(abs, reached)) <= WIDEST:
            ranges[op] = min(0.0, *reached), max(0.0, *reached)
    return {x: Calibrated(low=low, high=high, bits=16) for x, (low, high) in ranges.items()}


def _terms(op: ops.Op) -> int:
    """How many elements of its operand it may add together."""
    match op:
        case ops.Reduce(x, "sum", axis):
            return x.type.capacity[axis]
        case ops.Pool(_, "sum", window):
            return window.taps
    return 1
