"""Moving values between the rows and the lanes of a vector."""

from shims.vector.emit import pick, rows_of
from shims.vector.frontend import Emit, Numba, primitive
from shims.vector.values import VectorType


def _exchanged(b: Numba, upper: Numba, lower: Numba, run: int) -> tuple[Numba, Numba]:
    """The odd runs of lanes of one row change places with the even runs of the other."""
    lanes = upper.type.count
    front = [lanes + lane - run if lane & run else lane for lane in range(lanes)]
    return pick(b, front, upper, lower), pick(b, [lane + run for lane in front], upper, lower)


def _runs(x: Numba) -> list[int]:
    if x.rows != x.lanes or x.lanes & x.lanes - 1:
        raise TypeError("needs as many rows as lanes, and a power of two")
    return [x.lanes >> step for step in range(1, x.lanes.bit_length())]


@primitive
def transposed(x: Numba) -> tuple[Numba, Emit]:
    """Of as many rows as lanes: lane i of row r is lane r of row i."""
    runs = _runs(x)

    def emit(b: Numba, value: Numba) -> Numba:
        rows = rows_of(b, value, x, x)
        for run in runs:
            for r in (r for r in range(x.rows) if not r & run):
                rows[r], rows[r + run] = _exchanged(b, rows[r], rows[r + run], run)
        return x.joined(b, rows)

    return x, emit


@primitive
def totals_by_lane(x: Numba) -> tuple[Numba, Emit]:
    """Of as many rows as lanes: one row, whose lane r is the sum of row r."""
    runs, type = _runs(x), VectorType(x.element, x.lanes)

    def emit(b: Numba, value: Numba) -> Numba:
        rows, add = rows_of(b, value, x, x), b.fadd if x.element.is_float else b.add
        for run in runs:
            rows = [add(*_exchanged(b, rows[r], rows[r + run], run)) for r in range(run)]
        return type.joined(b, rows)

    return type, emit
