"""Values by the reference semantics: floats in float64, integers exactly."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

from numerics import Array
from registry.ir import Computed, Node, Value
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
