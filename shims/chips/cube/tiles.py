"""How the cube unit cuts its work into pieces that its buffers hold."""

from dataclasses import dataclass

from shims import DType, ops
from shims.chips.cube.knobs import CubeKnobs
from shims.chips.cube.layouts import M0, at_least_2d, n0, round_up

KEY_TILE = 64
"""The slots that attention takes at a time."""
SUM_BYTES = 4


def sides(op: ops.Linear | ops.MatMul) -> tuple[int, int, int]:
    """m, n and k, at the largest row count."""
    m, n = at_least_2d(op.type.capacity)[-2:]
    return m, n, op.operands[0].type.capacity[-1]


@dataclass(frozen=True)
class Tile:
    """[m, k] lies in the left buffer, [n, k] in the right one, and [m, n] in that for sums. All are whole fractals."""

    m: int
    n: int
    k: int

    @staticmethod
    def of(op: ops.Linear | ops.MatMul, operands: DType, knobs: CubeKnobs) -> "Tile":
        """As deep as will fit, then as wide, then as tall."""

        def fitting(size: int, room: int, multiple: int) -> int:
            return min(round_up(max(size, 1), multiple), room // multiple * multiple)

        left, right = knobs.left_bytes // operands.itemsize, knobs.right_bytes // operands.itemsize
        sums = knobs.sum_bytes // SUM_BYTES
        m, n, k = sides(op)
        k = fitting(k, min(left, right) // M0, n0(operands))
        n = fitting(n, min(right // k, sums // M0), M0)
        return Tile(fitting(m, min(left // k, sums // n), M0), n, k)
