"""The operands of a matmul as a matrix unit's adder sees them: narrow elements, with their scales set apart."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from numerics.dtypes import Array, DType
from numerics.quant import QuantFormat
from numerics.rounding import Rounding


class Terms(NamedTuple):
    """Where the terms of the sums lie in an operand."""

    axes: tuple[int, ...] = (-1,)
    """Those that are summed over, counted from the end."""
    as_rows: Callable[[Array], Array] = np.asarray
    """Moves its values into matrices whose rows hold the terms of a sum. It may add zeros."""


ROWS = Terms()
COLUMNS = Terms((-2,), lambda x: x.swapaxes(-1, -2))


@dataclass(frozen=True)
class Factor:
    """Matrices whose rows hold the terms of a sum."""

    elements: Array
    """f32[..., rows, k]"""
    normal: Array | float
    """A subnormal element has the exponent of this: one number, or one for each element."""
    scales: Array | None = None
    """[..., rows, runs]: what the sums are multiplied by, once they have left the adder."""
    run: int | None = None
    """How many terms share a scale, unless they all do."""

    @staticmethod
    def plain(values: Array, to: Rounding) -> "Factor":
        return Factor(np.asarray(to(values), np.float32), to.dtype.smallest_normal)

    @staticmethod
    def of(values: Array, format: QuantFormat | None, to: Rounding, terms: Terms = ROWS) -> "Factor":
        """Plain values are rounded as `to`. Those in a format are taken as given, and scaled as kernels scale them.

        A block's narrow scale goes into the adder with its element. An f32 scale multiplies the sum of the terms that
        share it. If no stretch of terms shares it, the adder is given the decoded values, as it is for integer codes.
        """
        if format is None or not format.rounds:
            return Factor.plain(values, to).moved(terms.as_rows)
        if format.element is None:
            return _given(values, format.cast or DType.F32).moved(terms.as_rows)
        elements, scales, tensor_scale = format.split(values)
        if format.scale is not DType.F32:
            normal = np.broadcast_to(format.element.smallest_normal * scales, values.shape)
            inside = Factor(np.asarray(elements * scales, np.float32), normal).moved(terms.as_rows)
            above = np.full((*inside.elements.shape[:-1], 1), tensor_scale)
            return inside if format.scale is DType.E8M0 else replace(inside, scales=above)
        if not values.size:
            return _given(values, format.element).moved(terms.as_rows)
        factor = _given(elements, format.element).moved(terms.as_rows)
        each = terms.as_rows(np.broadcast_to(scales, values.shape))
        if not scales.ndim or all(scales.shape[axis] == 1 for axis in terms.axes):
            return replace(factor, scales=each.max(-1, keepdims=True))
        if (format.scale_by, terms.axes) in (("block", (-1,)), ("tile", (-1,)), ("tile", (-2,))):
            return replace(factor, scales=each[..., :: format.block], run=format.block)
        return _given(values, DType.F32).moved(terms.as_rows)

    def moved(self, move: Callable[[Array], Array]) -> "Factor":
        """With its rows chosen or rearranged. Its terms may be too, unless it has a `run`."""
        normal = move(self.normal) if isinstance(self.normal, np.ndarray) else self.normal
        return Factor(move(self.elements), normal, None if self.scales is None else move(self.scales), self.run)

    def between(self, start: int, stop: int) -> "Factor":
        """Only some of each sum's terms."""
        assert self.run is None
        return replace(replace(self, scales=None).moved(lambda x: x[..., start:stop]), scales=self.scales)

    def scale_of_each(self) -> Array:
        """An array that broadcasts to the elements."""
        if self.scales is None or self.run is None:
            return np.ones(()) if self.scales is None else np.asarray(self.scales, np.float64)
        return np.asarray(self.scales[..., np.arange(self.elements.shape[-1]) // self.run], np.float64)


def _given(values: Array, dtype: DType) -> Factor:
    return Factor(np.asarray(values, np.float32), dtype.smallest_normal)
