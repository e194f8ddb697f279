"""Works out, while a graph is being imported, the values on which its shapes depend."""

from collections.abc import Mapping, Sequence

import numpy as np

from numerics import Array
from registry import idioms as ix
from registry import ops
from registry.idioms.constants import evaluated
from registry.ir import Input, Node, Value, walk
from shims.onnx.errors import OnnxError

MOST_CARRIED = 64
"""An input with more values than this is data, and never a shape."""
MOST_FOLDED = 1 << 26
MOST_SETTLED = 1 << 22


class Folder:
    """A shape may depend on constants, on other shapes, and on inputs that carry shapes, whose values it then binds."""

    def __init__(self, given: Mapping[str, Array]) -> None:
        self.bound: dict[Input, Array] = {}
        self._given = given
        self._known: dict[Node, Array] = {}
        self._fixed: dict[Node, bool] = {}

    def known(self, value: Value, what: str, binding: bool = True) -> Array:
        """`what` says in an error which value this is. Without `binding`, every input counts as data."""
        if value not in self._known:
            order = walk([value], stop=self._known)
            start = {x: self._known[x] for node in order for x in node.operands if x in self._known}
            for x in order:
                if isinstance(x, Input):
                    if not (binding and _carries_a_shape(x, order)):
                        raise OnnxError(
                            f"its {what} depends on data computed from the input {x.key!r}, "
                            "but must be known when the graph is planned"
                        )
                    start[x] = self.bound[x] = self._value_of(x, what)
            if (size := max(type.size for node in order for type in node.types)) > MOST_FOLDED:
                raise OnnxError(f"its {what} takes {size:,} values to work out, over the limit of {MOST_FOLDED:,}")
            # Short ones on the way are kept too, or a loop's counter would be counted up again at each step.
            kept = [x for x in order if x is value or (len(x.types) == 1 and x.type.size <= MOST_CARRIED)]
            self._known.update(zip(kept, evaluated(kept, start), strict=True))
        return self._known[value]

    def settled(self, value: Value) -> Value:
        """Floats computed from constants alone, as the file's author saw them. Any other value is left as it is."""
        if not (value.operands and value.type.dtype.is_float):
            return value
        for x in walk([value], stop=self._fixed):
            small = not isinstance(x, Input) and all(type.size <= MOST_SETTLED for type in x.types)
            self._fixed[x] = small and all(self._fixed[operand] for operand in x.operands)
        return ix.constant(self.known(value, "input"), value.type.dtype) if self._fixed[value] else value

    def _value_of(self, x: Input, what: str) -> Array:
        if x.key not in self._given:
            raise OnnxError(
                f"its {what} depends on the values of the input {x.key!r}. "
                "Give them, with inputs= or --inputs, or let Backend bind them at the call."
            )
        return np.array(self._given[x.key])


def _carries_a_shape(x: Input, path: Sequence[Node]) -> bool:
    """A short vector that is used as it stands, or whose integers go through plain arithmetic."""
    if len(x.type.shape) > 1 or x.type.size > MOST_CARRIED:
        return False
    reached: set[Node] = {x}
    for node in path:
        if not reached.isdisjoint(node.operands):
            reached.add(node)
    steps = reached - {x}
    if x.type.dtype.is_float:
        return all(isinstance(step, ops.Move) for step in steps)
    return all(isinstance(step, ops.Move | ops.Elementwise | ops.Gather) for step in steps)
