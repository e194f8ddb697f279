"""The form of a graph in which its values are calibrated and given scales."""

from numerics import DType
from registry import ops
from registry.ir import ClassId, Decomposable, Node, TensorGraph, Value, named
from registry.ops.elementwise import cast
from registry.rewrites.graph import RuleGraph
from shims.planner.passes.simplify import simplify
from shims.planner.prepare.canonical import Passes
from shims.planner.prepare.integer.grids import is_narrow

WITH_INNER_RANGES = frozenset({ClassId.ATTENTION, ClassId.MASKED_ATTENTION, ClassId.LATENT_ATTENTION, ClassId.ROTATION})
"""The classes whose ops hold values that need ranges of their own, such as the scores of attention."""


def calibrated_form(graph: TensorGraph) -> TensorGraph:
    """The graph whose values a calibration names. No chip has a say in it, so one calibration serves them all.

    Every canonical rule has run, and each op that integers cannot do in one piece has given way to its decomposition.
    """
    graph.check()
    graph = simplify(Passes(None, [], whole=frozenset(ClassId))(_in_f32(_plainly(graph))))
    while True:
        g, new = RuleGraph(graph), dict[Value, Value]()
        for op in graph.ops:
            with named(f"{op.name}/{op.mnemonic}" if op.name else op.mnemonic):
                new.update(zip(op.results, _opened(op, g), strict=False))
        if not new:
            return graph
        graph = simplify(graph.replaced(new))


def _plainly(graph: TensorGraph) -> TensorGraph:
    """With the simpler of two spellings of floats. The other minds infinities and last bits, which codes lack."""
    twofold = [op for op in graph.ops if isinstance(op, ops.Either) and op.type.dtype.is_float]
    return graph.replaced({op: op.otherwise for op in twofold}) if twofold else graph


def _opened(op: ops.Op, g: RuleGraph) -> tuple[Value, ...]:
    """What takes its place, if anything. A quotient is a product with a reciprocal, which is a table."""
    match op:
        case ops.Div(a, b) if op.type.dtype.is_float and b not in g.constants and g.number(a) is None:
            return (a * (1 / b),)
        case Decomposable() if op.cls in WITH_INNER_RANGES:
            return op.parts()
    return ()


def _in_f32(graph: TensorGraph) -> TensorGraph:
    """With narrow floats only at its edges. Codes take their place, and a scale needs the range of f32."""
    if not any(is_narrow(type.dtype) for op in graph.ops for type in op.types) or graph.states:
        return graph
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        with named(node.name):
            if isinstance(node, ops.Cast) and is_narrow(node.dtype):
                new[node] = cast(new[node.x], DType.F32)
            elif isinstance(node, ops.DequantizeLinear):
                new[node] = node.reading([cast(new[node.x], node.code_type), *map(new.__getitem__, node.operands[1:])])
            else:
                made = node.over(new)
                new[node] = cast(made, DType.F32) if len(made.types) == 1 and is_narrow(made.type.dtype) else made
    return TensorGraph(graph.inputs, {name: cast(new[x], x.type.dtype) for name, x in graph.outputs.items()})
