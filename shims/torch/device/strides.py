"""A strided tensor as a value of a graph, which knows only dense buffers that begin at aligned addresses."""

from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from math import prod
from operator import add

from torch import Tensor

from numerics import DType
from registry import idioms as ix
from registry import ops
from registry.ir import TensorType, Value
from shims.torch.device.storage import span
from shims.torch.tensors import dtype_of


@dataclass(frozen=True)
class Box:
    """A dense array that has the tensor as a slice of each axis. Its last axis is the gap between neighbours."""

    shape: tuple[int, ...]
    starts: tuple[int, ...]
    before: int
    """Elements from its first to the tensor's first."""


class Window:
    """The stretch of a storage that a graph is given in order to reach one tensor in it."""

    def __init__(self, x: Tensor, alignment: int) -> None:
        self.shape, self._strides = tuple(x.shape), x.stride()
        moving = (axis for axis, length in enumerate(self.shape) if length > 1 and self._strides[axis])
        self._axes = sorted(moving, key=lambda axis: -self._strides[axis])
        self._box = None if x.is_contiguous() else self._boxed(x)
        before = self._box.before if self._box else 0
        self._length = prod(self._box.shape) if self._box else span(self.shape, self._strides)
        self._skip = (x.data_ptr() - before * x.itemsize) % alignment // x.itemsize
        self._contiguous = x.is_contiguous()
        self.lead = (self._skip + before) * x.itemsize
        """Bytes from its beginning to the tensor's first element."""
        self.exact = self._contiguous and not self._skip
        """Whether it is the tensor itself."""
        self.type = TensorType(self.shape if self.exact else (self._skip + self._length,), dtype_of(x.dtype))

    @property
    def repeats(self) -> bool:
        """Whether it is expanded, so that several elements are one."""
        return prod(self.shape) > prod(self.shape[axis] for axis in self._axes)

    def read(self, window: Value) -> Value:
        if self.exact:
            return window
        if self._contiguous:
            return ix.reshape(ix.sliced(window, 0, self._skip), self.shape)
        if self._box is None:
            return ops.Gather(window, self._places())
        x = ix.reshape(ix.sliced(window, 0, self._skip), self._box.shape)
        lengths = [self.shape[axis] for axis in self._axes]
        for axis, (start, length) in enumerate(zip(self._box.starts, [*lengths, 1], strict=True)):
            x = ix.sliced(x, axis, start, start + length)
        x = ix.transpose(ix.reshape(x, lengths), [self._axes.index(axis) for axis in sorted(self._axes)])
        kept = [length if axis in self._axes else 1 for axis, length in enumerate(self.shape)]
        return ix.broadcast_to(ix.reshape(x, kept), self.shape)

    def written(self, window: Value, values: Value, alone: bool) -> Value:
        """The window with these values in the tensor's places. Unless `alone`, another target may lie in its lead."""
        if self.exact:
            return values
        count = prod(self.shape)
        fills = self._length == count and not self.repeats and (self._box or self._contiguous)
        if not fills or (self._skip and not alone):
            return ops.Scatter(window, ix.reshape(self._places(), (count,)), ix.reshape(values, (count,)))
        still = [axis for axis in range(len(self.shape)) if axis not in self._axes]
        flat = ix.reshape(ix.transpose(values, still + self._axes), (count,))
        return ix.concat([ix.sliced(window, 0, 0, self._skip), flat], 0) if self._skip else flat

    def _boxed(self, x: Tensor) -> Box | None:
        """`None` if the axes interleave or overlap, or if no box lies within the storage."""
        steps = [self._strides[axis] for axis in self._axes]
        lengths = [*(self.shape[axis] for axis in self._axes), 1]
        if any(outer % inner for outer, inner in pairwise(steps)):
            return None
        shape = (lengths[0], *(outer // inner for outer, inner in pairwise([*steps, 1])))
        offset, room = int(x.storage_offset()), x.untyped_storage().nbytes() // x.itemsize
        for before in offset % (steps or [1])[0], 0:
            starts = (0, *(before % outer // inner for outer, inner in pairwise([*steps, 1])))
            inside = all(start + length <= size for start, length, size in zip(starts, lengths, shape, strict=True))
            if inside and offset - before + prod(shape) <= room:
                return Box(shape, starts, before)
        return None

    def _places(self) -> Value:
        """Each element's index in the window."""
        places = [ix.full((1,) * len(self.shape), self.lead // self.type.dtype.itemsize, DType.I64)]
        for axis in self._axes:
            steps = ix.arange(0, self.shape[axis] * self._strides[axis], self._strides[axis], DType.I64)
            places.append(ix.reshape(steps, [-1] + [1] * (len(self.shape) - axis - 1)))
        return ix.broadcast_to(reduce(add, places), self.shape)
