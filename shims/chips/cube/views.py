"""A value as kernels address it. Plain and fractal values differ only in their strides, and so share kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from shims import Argument, Buffer, Dim, Placed, Plain, Pointer, Rows, Static
from shims.chips.cube.layouts import M0, Coded, Fractal, elements_of, n0

RANK = 5
"""Shapes are padded to this rank, so that lower ones do not multiply kernels."""
GRAIN = 16384
"""Elements that are worth handing to another thread."""
MOST_CHUNKS = 16


@dataclass(frozen=True)
class Axis:
    size: Dim
    step: int = 0
    leap: int | None = None
    """From one fractal to the next, if it has fractals."""

    def across(self, run: int) -> tuple[int, int]:
        return self.step * run if self.leap is None else self.leap, self.step


@dataclass(frozen=True)
class View:
    start: Pointer
    axes: tuple[Axis, ...]

    @staticmethod
    def of(placed: Placed) -> "View":
        """Of its numbers, or its codes."""
        return View.over(placed.buffer, elements_of(placed.type))

    @staticmethod
    def of_scales(placed: Placed) -> "View":
        layout = Coded(elements_of(placed.type))
        return View.over(placed.buffer.part(layout.scales_at, layout.scales.nbytes), layout.scales)

    @staticmethod
    def over(buffer: Buffer, layout: Plain | Fractal) -> "View":
        start, shape = Pointer(buffer, layout.dtype), layout.type.shape
        if isinstance(layout, Plain):
            return View(start, tuple(map(Axis, shape, layout.strides)))
        *leading, panel, band, row, column = layout.strides
        rows, width = (1, 1, *shape)[-2:]
        return View(start, (*map(Axis, shape, leading), Axis(rows, row, band), Axis(width, column, panel)))

    def broadcast(self, shape: Sequence[Dim]) -> "View":
        """To the same rank or a higher one, in which only the sizes of 1 may change."""
        axes = self._padded(len(shape))
        shape = (1,) * (len(axes) - len(shape)) + tuple(shape)
        return replace(self, axes=tuple(a if a.size == n else Axis(n) for a, n in zip(axes, shape, strict=True)))

    def transposed(self, order: Sequence[int]) -> "View":
        """Of a plain value; or swapping the axes of square fractals."""
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def sliced(self, axis: int, taken: range) -> "View":
        """Of a plain value."""
        step = self.axes[axis].step
        start = replace(self.start, offset=self.start.offset + taken.start * step)
        return View(start, (*self.axes[:axis], Axis(len(taken), taken.step * step), *self.axes[axis + 1 :]))

    @property
    def chunks(self) -> int:
        sizes = [axis.size.most if isinstance(axis.size, Rows) else axis.size for axis in self.axes]
        return max(1, min(prod(sizes) // GRAIN, prod(sizes[:-1]), MOST_CHUNKS))

    @property
    def shape(self) -> Argument:
        """As a kernel's `Shape`."""
        *leading, rows, width = (axis.size for axis in self._padded(RANK))
        return tuple(leading), rows, width

    @property
    def matrices(self) -> Argument:
        """As a kernel's `Matrices`."""
        *leading, rows, columns = self._padded(RANK)
        run, in_fractals = n0(self.start.dtype), int(columns.leap is not None)
        steps = tuple(axis.step for axis in leading)
        return self.start, steps, *rows.across(M0), *columns.across(run), Static(run), in_fractals

    def _padded(self, rank: int) -> tuple[Axis, ...]:
        return (Axis(1),) * (rank - len(self.axes)) + self.axes
