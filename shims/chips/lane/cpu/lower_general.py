"""Launches for the ops that work on tensors of any rank."""

from collections.abc import Sequence
from typing import assert_never

from registry import ops
from registry.graph import TensorGraph
from registry.node import Input
from registry.types import Shape, TensorType
from shims import vector
from shims.chips.lane.cpu.chains import line_routine
from shims.chips.lane.cpu.kernels import indexing, strided
from shims.chips.lane.cpu.loops import Loops, chunks, strides
from shims.protocol import Site
from shims.runtime.launches import Arguments, KernelLaunch, Pointer
from shims.runtime.layouts import Plain
from shims.target import Static

Strided = tuple[Pointer, Sequence[int]]


def _pointwise(label: str, type: TensorType, body: TensorGraph, arrays: Sequence[Strided]) -> KernelLaunch:
    outer, width, steps = Loops.over(type.shape, *(steps for _, steps in arrays)).lines()
    parts = chunks(type.size)
    arguments: Arguments = {
        "chunks": parts,
        "shape": outer.shape,
        "width": width,
        "arrays": tuple(zip((pointer for pointer, _ in arrays), outer.strides, steps, strict=True)),
        "line": line_routine(body, steps[:-1]),
    }
    return KernelLaunch(strided.pointwise, arguments, parts, label=label)


def copy(type: TensorType, source: Strided, out: Strided) -> KernelLaunch:
    element = Input("x", TensorType((), type.dtype))
    return _pointwise("copy", type, TensorGraph([element], {"x": element}), [source, out])


def elementwise(op: ops.Elementwise | ops.Activate | ops.Chain, at: Site) -> list[KernelLaunch]:
    inputs = tuple(dict.fromkeys(op.operands))
    body = TensorGraph.between(inputs, op.parts() if isinstance(op, ops.Chain) else [op])
    arrays = [
        (Pointer.to(placed), strides(placed.type, len(op.type.shape)))
        for placed in (*(at[x] for x in inputs), *at.results)
    ]
    return [_pointwise("pointwise", op.type, body, arrays)]


def move(op: ops.Move, at: Site) -> list[KernelLaunch]:
    """Every move is a copy between two strided views."""
    x, out = at.operands[0], at.results[0]
    steps, whole = strides(x.type), strides(op.type)

    def part(shape: Shape, source: Strided, offset: int = 0) -> KernelLaunch:
        return copy(TensorType(shape, op.type.dtype), source, (Pointer.to(out, offset), whole))

    match op:
        case ops.Copy() | ops.Relayout() | ops.Reshape():
            return [part(op.type.shape, (Pointer.to(x), whole))]
        case ops.Broadcast(_, shape):
            return [part(shape, (Pointer.to(x), strides(x.type, len(shape))))]
        case ops.Transpose(_, order):
            return [part(op.type.shape, (Pointer.to(x), [steps[axis] for axis in order]))]
        case ops.Slice(_, axis, start, _, step):
            source = Pointer.to(x, start * steps[axis])
            steps[axis] *= step
            return [part(op.type.shape, (source, steps))]
        case ops.Concat(_, axis):
            launches, start = [], 0
            for piece in at.operands:
                launches.append(part(piece.type.shape, (Pointer.to(piece), strides(piece.type)), start * whole[axis]))
                start += piece.type.capacity[axis]
            return launches
        case ops.LastRow():
            arguments: Arguments = {"x": x, "rows": x.type.shape[0], "out": out, "width": op.type.size}
            return [KernelLaunch(indexing.last_row, arguments)]
        case _:
            assert_never(op)


def reduce(op: ops.Reduce, at: Site) -> list[KernelLaunch]:
    x = op.x.type
    loops = Loops.over(op.type.shape, strides(x), strides(op.type)).padded()
    parts = chunks(x.size, op.type.size)
    arguments: Arguments = {
        "chunks": parts,
        "shape": loops.shape,
        "x": at[op.x],
        "x_strides": loops.strides[0],
        "count": x.shape[op.axis],
        "stride": Plain.of(x).strides[op.axis],
        "out": at.results[0],
        "out_strides": loops.strides[1],
        "combine": {"max": vector.maximum, "min": vector.minimum}.get(op.kind, strided.plus),
        "adds": Static(op.kind in ("sum", "mean")),
        "conclude": strided.divided if op.kind == "mean" else strided.as_is,
    }
    return [KernelLaunch(strided.reduce, arguments, parts)]
