"""Writes routines for graphs of elementwise ops. Their source holds only names and numbers of ours."""

from collections.abc import Sequence
from functools import cache
from typing import Any, assert_never, cast

from numerics.dtypes import DType
from registry import ops
from registry.graph import TensorGraph
from registry.node import Constant, Input, Node, Value, walk
from registry.ops.composite import Activation
from registry.types import TensorType
from shims import vector
from shims.chips.lane.cpu.kernels.strided import offset


def line_routine(body: TensorGraph, steps: Sequence[int]) -> vector.Routine:
    """A `line` for `pointwise`. Its arrays are the body's inputs, `steps` apart in a line, then the output."""
    setup, loads = [], []
    for n in range(len(steps) + 1):
        setup.append(f"p{n} = arrays[{n}][0] + offset(index, shape, arrays[{n}][1])")
    for n, step in enumerate(steps):
        strided = f"gather(p{n} + at * arrays[{n}][2], arrays[{n}][2], last - at)"
        loads.append(f"x{n} = " + {0: f"spread(p{n})", 1: f"load_some(p{n} + at, last - at)"}.get(step, strided))
    statements, result = _statements(body.inputs, *body.outputs.values())
    loop = [*loads, *statements, f"store_some(p{len(steps)} + at, {result}, last - at)"]
    lines = [*setup, "for at in range(first, last, LANES):", *(f"    {line}" for line in loop)]
    return _routine("line(arrays, shape, index, first, last)", tuple(lines))


@cache
def activation_routine(kind: Activation) -> vector.Routine:
    x = Input("x", TensorType((), DType.F32))
    statements, result = _statements([x], ops.Activate(x, kind))
    return _routine(f"{kind}(x0)", (*statements, f"return {result}"))


def _statements(inputs: Sequence[Value], output: Value) -> tuple[list[str], str]:
    names: dict[Node, str] = {x: f"x{n}" for n, x in enumerate(inputs)}
    lines: list[str] = []

    def write(value: Value) -> None:
        for node in walk([value], stop=names):
            if isinstance(node, ops.Activate):
                write(part := node.parts()[0])
                names[node] = names[part]
                continue
            if isinstance(node, Constant):  # a number in an activation's parts; a chain's own are inputs
                expression = f"filled({float(node.tensor.values())!r})"
            else:
                expression = _spelling(cast(ops.Elementwise, node)).format(*(names[x] for x in node.operands))
            names[node] = f"v{len(lines)}"
            lines.append(f"{names[node]} = {expression}")

    write(output)
    return lines, names[output]


def _spelling(op: ops.Elementwise) -> str:
    match op:
        case ops.Div() if op.type.dtype.is_integer:
            return "quotient({}, {})"
        case ops.Add() | ops.Sub() | ops.Mul() | ops.Div() | ops.Less() | ops.Equal() | ops.And() | ops.Or():
            return f"{{}} {_SYMBOLS[op.mnemonic]} {{}}"
        case ops.Exp() | ops.Log() | ops.Sqrt() | ops.Tanh() | ops.Sigmoid() | ops.Erf():
            return f"{op.mnemonic}({{}})"
        case ops.Sin() | ops.Cos() | ops.Floor():
            return f"{op.mnemonic}({{}})"
        case ops.Round():
            return "rint({})"
        case ops.Maximum() | ops.Minimum():
            return f"{op.mnemonic}({{}}, {{}})"
        case ops.Neg():
            return "-{}"
        case ops.Not():
            return "~{}"
        case ops.Abs():
            return "absolute({})"
        case ops.Where():
            return "where({}, {}, {})"
        case ops.Cast(_, dtype):
            return f"convert({{}}, {dtype.name})"
        case _:
            assert_never(op)


_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "less": "<", "equal": "==", "and": "&", "or": "|"}


@cache
def _routine(head: str, lines: tuple[str, ...]) -> vector.Routine:
    scope: dict[str, Any] = {name: getattr(vector, name) for name in vector.__all__} | {
        "offset": offset,
        "__name__": __name__,
    }
    exec("\n    ".join([f"def {head}:", *lines]), scope)
    return vector.routine(scope[head.partition("(")[0]])
