"""A custom op that has a meaning and no parts: its author states the error, and the contract gives it a size."""

from collections.abc import Sequence

import numpy as np

from numerics.bounds import Ball, rounded, summed
from numerics.contract import Arithmetic
from numerics.dtypes import Array
from numerics.rounding import Rounding
from registry.ops import Custom


def declared(op: Custom, operands: Sequence[Array], arithmetic: Arithmetic, rows: int) -> list[Ball]:
    """What the rounding of operands does to a result is not estimated, but computed from the meaning."""
    narrow, accumulator = Rounding.of(arithmetic, arithmetic.operands), Rounding.of(arithmetic, arithmetic.accumulator)
    read = [narrow(array) if array.dtype == np.float64 else array for array in operands]
    errors = op.definition.error(op, read, rows)
    values = op.meant(operands, rows)
    same = all(np.array_equal(a, b, equal_nan=True) for a, b in zip(read, operands, strict=True))
    terms = sum(array.size for array in operands)

    def ball(value: Array, moved: Array, error: Array) -> Ball:
        if value.dtype != np.float64:
            return Ball(value).freed(moved != value)
        start = Ball.around(value, np.abs(moved - value)).freed(np.isfinite(moved) & ~np.isfinite(value))
        return rounded(summed(start, error, accumulator, terms=0, steps=1, underflows=terms), accumulator)

    return list(map(ball, values, values if same else op.meant(read, rows), errors))
