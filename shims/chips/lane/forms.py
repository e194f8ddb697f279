"""A product as the lane sees it."""

from dataclasses import dataclass
from math import prod

from numerics.formats import WeightFormat
from registry.node import Constant, Value
from registry.ops import GatedLinear, Linear, LinearEpilogue, MergedLinear, Op

GEMV_ROWS = 4
"""The most rows that are taken one at a time."""


@dataclass(frozen=True)
class GemvForm:
    """x[rows, k] by stored weights [n, k]. `rows` is the most that the plan covers."""

    rows: int
    n: int
    k: int
    format: WeightFormat

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", WeightFormat.of(self.format))


def stored_format(weight: Value) -> WeightFormat | None:
    match weight:
        case Constant(tensor, None) if isinstance(tensor.format, WeightFormat) and len(tensor.shape) == 2:
            return tensor.format
    return None


def weights_of(op: Op) -> tuple[Value, ...]:
    """The matrices by which an op multiplies its first operand, transposed."""
    match op:
        case Linear(_, weight) | LinearEpilogue(_, weight):
            return (weight,)
        case MergedLinear(_, weights):
            return weights
        case GatedLinear(_, gate, up):
            return gate, up
    return ()


def form_of(op: Op) -> GemvForm | None:
    """The product, its weights stacked. `None` unless they are all constants in one weight format."""
    weights = weights_of(op)
    formats = {stored_format(weight) for weight in weights}
    if len(formats) != 1 or (format := formats.pop()) is None:
        return None
    *rows, k = op.operands[0].type.capacity
    return GemvForm(prod(rows), sum(weight.type.capacity[0] for weight in weights), k, format)
