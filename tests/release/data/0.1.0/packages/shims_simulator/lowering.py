"""Ops as commands. There is little more to each than choosing strides."""

from collections.abc import Sequence
from dataclasses import replace

from shims import Op, Placed, Plain, Rows, ShimsError, Site, ops
from shims_simulator.wire import Command, Opcode, View


def commands(op: Op, at: Site) -> Sequence[Command]:
    out, shape = _view(at.results[0]), op.type.shape
    views = [_view(placed) for placed in at.operands]
    x = views[0]

    def command(opcode: Opcode, *operands: View, depth: int | Rows = 1) -> list[Command]:
        return [Command(op.mnemonic, opcode, shape, (out, *operands), depth)]

    if isinstance(op, ops.Elementwise):
        return command(Opcode[op.mnemonic.upper()], *views)
    match op:
        case ops.Reduce(source, kind, axis):
            return command(Opcode[kind.upper()], _deep(x, axis), depth=source.type.shape[axis])
        case ops.Linear(_, weight):
            return command(Opcode.DOT, _deep(x, -1), _without(_deep(views[1], 1), 1), depth=weight.type.shape[1])
        case ops.MatMul(a, _):
            return command(Opcode.DOT, _deep(x, -1), _deep(views[1], -2), depth=a.type.shape[-1])
        case ops.Gather(table, _):
            index = _followed(views[1], len(table.type.shape) - 1)
            return command(Opcode.GATHER, _without(_deep(x, 0), 0), index, depth=table.type.shape[0])
        case ops.Scatter(_, _, rows):
            operands = _deep(out, 0), views[2], _followed(views[1], len(shape) - 1)
            return [Command(op.mnemonic, Opcode.SCATTER, rows.type.shape, operands, depth=shape[0])]
        case ops.Copy() | ops.Broadcast():
            return command(Opcode.CAST, x)
        case ops.Reshape():
            return command(Opcode.CAST, replace(x, strides=out.strides))
        case ops.Transpose(_, order):
            return command(Opcode.CAST, replace(x, strides=tuple(x.strides[axis] for axis in order)))
        case ops.Slice(_, axis, start, _, step):
            return command(Opcode.CAST, _from(x, axis, start, step))
        case ops.LastRow(source):
            if isinstance(height := source.type.shape[0], Rows):
                return command(Opcode.CAST, replace(_from(x, 0, -1), per_row=x.strides[0]))
            return command(Opcode.CAST, _from(x, 0, height - 1))
        case ops.Concat(pieces, axis):
            copies, start = [], 0
            for piece, view in zip(pieces, views, strict=True):
                copies.append(Command(op.mnemonic, Opcode.CAST, piece.type.shape, (_from(out, axis, start), view)))
                start += piece.type.capacity[axis]
            return copies
        case _:
            raise ShimsError(f"the simulator has no command for {op.mnemonic}")


def _view(placed: Placed) -> View:
    """An axis of size 1 has no stride, so it broadcasts."""
    type, buffer = placed.type, placed.buffer
    steps = zip(type.shape, Plain.of(type).strides, strict=True)
    strides = tuple(0 if dim == 1 else stride * type.dtype.itemsize for dim, stride in steps)
    return View(buffer.region, type.dtype, buffer.offset, strides)


def _from(view: View, axis: int, start: int, step: int = 1) -> View:
    """view[start::step], along one axis."""
    strides = list(view.strides)
    strides[axis] *= step
    return replace(view, offset=view.offset + start * view.strides[axis], strides=tuple(strides))


def _deep(view: View, axis: int) -> View:
    """That axis becomes the command's depth, and the view stands still along it otherwise."""
    return replace(_from(view, axis, 0, step=0), step=view.strides[axis])


def _without(view: View, axis: int) -> View:
    return replace(view, strides=view.strides[:axis] + view.strides[axis + 1 :])


def _followed(view: View, axes: int) -> View:
    """With more axes at the end, along which it stands still."""
    return replace(view, strides=view.strides + (0,) * axes)
