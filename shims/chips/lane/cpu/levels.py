"""How the constants of the integer ops lie in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import cast

import numpy as np

from numerics import Array, Bytes, DType, Tensor
from numerics.fixed_point import SHIFTS
from registry.ir import Constant
from registry.ir.op import check_indices
from registry.ops.quantized_products import Weighted
from shims.planner.compile.arena import aligned
from shims.runtime.layouts import Plain


@dataclass(frozen=True)
class Levels:
    """(weight - weight_zero) * weight_step, in the narrowest type that holds any such.

    Each group of a convolution lies as [outputs / lanes, words, lanes, `together` terms], with every tap's channels
    padded to whole words. A depthwise one, with `lanes` as its channels, so lies as [tap, channel]. With a `shortfall`,
    a term for each output follows, in the type of the sums: what they lack if each code of x is short by that.
    """

    op: Weighted = field(compare=False)
    groups: int
    lanes: int
    together: int
    shortfall: int | None = None
    factors: object = field(init=False)
    """What tells it from another packing of the same codes."""

    def __post_init__(self) -> None:
        tensors = (x and cast(Constant, x).tensor for x in (self.op.weight_zero, self.op.weight_step))
        vars(self)["factors"] = *tensors, self.op.block, self.op.weight_bits, self.op.dtype

    def __str__(self) -> str:
        return f"{self.dtype} in groups of {self.lanes} rows"

    @property
    def dtype(self) -> DType:
        return self.op.level_type

    @property
    def pitch(self) -> int:
        """The terms of one output, with their padding."""
        _, *taps, each = self.op.weight.type.capacity
        return prod(taps) * aligned(each, self.together)

    @property
    def group_size(self) -> int:
        return aligned(self._outputs // self.groups, self.lanes) * self.pitch

    @property
    def level_bytes(self) -> int:
        return self.groups * self.group_size * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.level_bytes + (0 if self.shortfall is None else self._outputs * self.op.dtype.itemsize)

    @property
    def _outputs(self) -> int:
        return self.op.weight.type.capacity[0]

    def pieces(self, tensor: Tensor) -> Iterator[Bytes]:
        factors = filter(None, (self.op.weight_zero, self.op.weight_step))
        given = {x: cast(Constant, x).tensor.values() for x in factors} | {self.op.weight: tensor.values()}
        levels, n, (_, *taps, each) = (
            self.op.levels(given, self.dtype.numpy),
            self._outputs // self.groups,
            tensor.shape,
        )
        rows = np.pad(
            levels.reshape(self.groups, n, prod(taps), each),
            [(0, 0), (0, -n % self.lanes), (0, 0), (0, -each % self.together)],
        )
        if rows.size:
            yield _bytes(rows.reshape(-1, self.lanes, self.pitch // self.together, self.together).swapaxes(1, 2))
        if self.shortfall is not None:
            yield _bytes(
                (levels.sum(tuple(range(1, levels.ndim)), np.int64) * self.shortfall).astype(self.op.dtype.numpy)
            )


class Shifts(Plain):
    """A rescale's shifts, which are checked as they are loaded."""

    def pieces(self, tensor: Tensor) -> Iterator[Bytes]:
        check_indices("the shift of a rescale", tensor.values(), SHIFTS.stop)
        return super().pieces(tensor)


def _bytes(array: Array) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
