"""Launches for the vector unit."""

from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import assert_never

from shims import Argument, KernelLaunch, Placed, Site, ops, vector
from shims.chips.cube.kernels import instructions, moves, pointwise, rows
from shims.chips.cube.layouts import CODES
from shims.chips.cube.views import Axis, View
from shims.vector import Routine


def by_lines(kernel: Routine, over: View, label: str = "", **arguments: "View | Argument") -> KernelLaunch:
    """A kernel whose chunks share out the lines of a view."""
    given = {name: each.matrices if isinstance(each, View) else each for name, each in arguments.items()}
    return KernelLaunch(kernel, {"chunks": over.chunks, "shape": over.shape, **given}, over.chunks, label=label)


def copy(source: View, out: View, label: str = "copy") -> KernelLaunch:
    return by_lines(pointwise.unary, out, label, out=out, a=source, f=instructions.same)


def elementwise(op: ops.Elementwise, at: Site) -> list[KernelLaunch]:
    out = View.of(at.results[0])
    kernel = (pointwise.unary, pointwise.binary, pointwise.ternary)[len(op.operands) - 1]
    shape = [axis.size for axis in out.axes]
    operands = {name: View.of(x).broadcast(shape) for name, x in zip("abc", at.operands, strict=False)}
    return [by_lines(kernel, out, op.mnemonic, out=out, f=instructions.instruction(op), **operands)]


def quantize(op: ops.Quantize, at: Site) -> list[KernelLaunch]:
    x, out = View.of(at[op.x]), View.of(at.results[0])
    if op.format != CODES:
        return [copy(x, out, "cast")]
    return [by_lines(rows.quantize, out, out=out, scales=View.of_scales(at.results[0]), x=x)]


def norm(op: ops.RmsNorm | ops.AddNorm | ops.NormQuant, at: Site) -> list[KernelLaunch]:
    x, out, eps = View.of(at[op.x]), View.of(at.results[-1]), float(op.eps)
    gain = View.of(at[op.gain]).broadcast([axis.size for axis in out.axes])
    if isinstance(op, ops.RmsNorm) or op.residual is None:
        return [by_lines(rows.rms_norm, out, out=out, x=x, gain=gain, eps=eps)]
    sums, residual = View.of(at.results[0]), View.of(at[op.residual])
    return [by_lines(rows.add_norm, out, out=out, sums=sums, x=x, residual=residual, gain=gain, eps=eps)]


def reduce(op: ops.Reduce, at: Site) -> list[KernelLaunch]:
    x, out = View.of(at[op.x]), View.of(at.results[0])
    if op.axis != len(op.type.shape) - 1:
        order = sorted(range(len(op.type.shape)), key=lambda axis: axis == op.axis)
        x, out = x.transposed(order), out.transposed(order)
    begin, combine, end = {
        "sum": (rows.nothing, instructions.add, rows.as_it_is),
        "mean": (rows.nothing, instructions.add, rows.averaged),
        "max": (rows.first_element, vector.maximum, rows.as_it_is),
        "min": (rows.first_element, vector.minimum, rows.as_it_is),
    }[op.kind]
    take = rows.add_run if combine is instructions.add and op.type.dtype.is_float else rows.combine_run
    return [by_lines(rows.reduce, x, op.kind, out=out, x=x, begin=begin, combine=combine, take=take, end=end)]


def move(op: ops.Move, at: Site) -> list[KernelLaunch]:
    source, result = at.operands[0], at.results[0]
    x, out = View.of(source), View.of(result)
    match op:
        case ops.Relayout():
            scales = [copy(View.of_scales(source), View.of_scales(result))] if op.type.quant == CODES else []
            return [copy(x, out, "to_fractals" if op.layout else "from_fractals"), *scales]
        case ops.Copy():
            return [copy(x, out)]
        case ops.Reshape():
            return [copy(replace(out, start=x.start), out)]
        case ops.Broadcast(_, shape):
            return [copy(x.broadcast(shape), out)]
        case ops.Transpose(_, order):
            return [copy(x.transposed(order), out)]
        case ops.Slice(_, axis, start, stop, step):
            return [copy(x.sliced(axis, range(start, stop, step)), out)]
        case ops.Concat(pieces, axis):
            stops = list(accumulate(piece.type.capacity[axis] for piece in pieces))
            spans = map(range, [0, *stops], stops)
            return [copy(View.of(at[piece]), out.sliced(axis, span)) for piece, span in zip(pieces, spans, strict=True)]
        case ops.LastRow():
            if len(op.type.shape) == 1:
                x, out = _as_column(x), _as_column(out)
            arguments = {"shape": out.shape, "out": out.matrices, "x_shape": x.shape, "x": x.matrices}
            return [KernelLaunch(moves.last_lines, arguments)]
        case _:
            assert_never(op)


def gather(op: ops.Gather, at: Site) -> list[KernelLaunch]:
    index, whole = View.of(at[op.index]), View.of(at.results[0])
    out = View(whole.start, (*whole.axes[: len(index.axes)], Axis(_row_width(at[op.table]), 1)))
    table, size = View.of(at[op.table]).start, op.table.type.shape[0]
    return [by_lines(moves.gather, out, out=out, index=_as_column(index), table=table, size=size)]


def scatter(op: ops.Scatter, at: Site) -> list[KernelLaunch]:
    target, index, written = at.operands
    sizes = {"size": op.type.shape[0], "width": _row_width(target), "count": op.index.type.shape[0]}
    return [KernelLaunch(moves.scatter, {"target": target, "index": index, "rows": written, **sizes})]


def _as_column(x: View) -> View:
    return replace(x, axes=(*x.axes, Axis(1, 1)))


def _row_width(table: Placed) -> int:
    return prod(table.type.capacity[1:])
