"""Arm's TOSA reference model as an oracle. `make tosa` installs it, in an environment of its own.

A graph is written as MLIR in the generic form, serialized by `tosa-translate`, and run on .npy files.
"""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from numerics import DType
from registry import ops
from registry.ir import Constant, walk

PROGRAMS = Path(__file__).parents[2] / ".venv-tosa" / "bin"
ELEMENTS = {DType.BOOL: "i1", DType.U8: "i8", DType.I64: "i48"}
BINARY = {ops.Add: "add", ops.Sub: "sub", ops.Div: "intdiv", ops.Maximum: "maximum", ops.Minimum: "minimum"}
PROPAGATE = "#tosa.nan_mode<PROPAGATE>"


def run(outputs, known, folder):
    """The outputs, given arrays for the inputs. It fails where TOSA calls a result unpredictable or an op illegal."""
    if not (PROGRAMS / "tosa_reference_model").exists():
        give_up = pytest.fail if os.environ.get("REQUIRE_TOSA") else pytest.skip
        give_up("not compared with TOSA's reference model: `make tosa` installs it")
    inputs = [x for x in walk(outputs) if x in known]
    (folder / "graph.mlir").write_text(Writer(inputs, outputs).text)
    for number, x in enumerate(inputs):
        np.save(folder / f"TosaInput_{number}.npy", known[x].view(np.int8) if x.type.dtype is DType.U8 else known[x])
    names = {
        "ifm": [f"TosaInput_{n}" for n in range(len(inputs))],
        "ofm": [f"TosaOutput_{n}" for n in range(len(outputs))],
    }
    files = [
        f"--{side}_{kind}={','.join(name + ending for name in listed)}"
        for side, listed in names.items()
        for kind, ending in (("name", ""), ("file", ".npy"))
    ]
    _program(folder, "tosa-translate", "--serialize", "graph.mlir", "-o", "graph.tosa")
    _program(folder, "tosa_reference_model", "--tosa_file=graph.tosa", "--flatbuffer_dir=.", "--output_dir=.", *files)
    return [
        np.load(folder / f"{name}.npy").astype(y.type.dtype.numpy)
        for name, y in zip(names["ofm"], outputs, strict=True)
    ]


def _program(folder, name, *arguments):
    """With no PATH, so that a failing one does not start a debugger."""
    done = subprocess.run([PROGRAMS / name, *arguments], cwd=folder, env={"PATH": ""}, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[:2000]


def _type(shape, dtype):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{ELEMENTS.get(dtype, dtype)}>"


def _array(numbers):
    return f"array<i64: {', '.join(map(str, np.ravel(numbers)))}>"


class Writer:
    """A tensor is a pair of its name and its type."""

    def __init__(self, inputs, outputs):
        self.lines = []
        self.tensors = {x: (f"%x{n}", _type(x.type.shape, x.type.dtype)) for n, x in enumerate(inputs)}
        arguments = list(self.tensors.values())
        for node in walk(outputs, stop=inputs):
            self.tensors[node] = (
                self.const(node.tensor.values(), node.type.dtype) if isinstance(node, Constant) else self.op(node)
            )
        names, types = (", ".join(each) for each in zip(*map(self.tensors.get, outputs), strict=True))
        signature = f"({', '.join(type for _, type in arguments)}) -> ({types})"
        self.text = "\n".join([
            f'"builtin.module"() ({{ "func.func"() <{{function_type = {signature}, sym_name = "main"}}> ({{',
            f"^bb0({', '.join(map(': '.join, arguments))}):",
            *self.lines,
            f'"func.return"({names}) : ({types}) -> ()',
            "}) : () -> () }) : () -> ()",
        ])  # fmt: skip

    def emit(self, operator, operands, type, **attributes):
        name, listed = f"%v{len(self.lines)}", ", ".join(f"{key} = {value}" for key, value in attributes.items())
        names, types = (", ".join(operand[part] for operand in operands) for part in (0, 1))
        properties = f"<{{{listed}}}>" if listed else ""
        self.lines.append(f'{name} = "tosa.{operator}"({names}) {properties} : ({types}) -> {type}')
        return name, type

    def const(self, values, dtype):
        values = np.asarray(values).astype(np.int8 if dtype is DType.U8 else np.int64)
        type = _type(values.shape, dtype)
        return self.emit("const", [], type, values=f"dense<{values.tolist()}> : {type}")

    def reshape(self, tensor, shape, dtype):
        sizes = f"dense<{list(shape)}> : tensor<{len(shape)}xindex>"
        return self.emit(
            "reshape",
            [tensor, self.emit("const_shape", [], f"!tosa.shape<{len(shape)}>", values=sizes)],
            _type(shape, dtype),
        )

    def shaped(self, x, shape):
        return self.tensors[x] if x.type.shape == tuple(shape) else self.reshape(self.tensors[x], shape, x.type.dtype)

    def op(self, op):
        shape, dtype = op.type.shape, op.type.dtype
        type, x = _type(shape, dtype), self.tensors[op.operands[0]]
        if isinstance(op, ops.Elementwise):
            return self.elementwise(
                op, type, [self.shaped(x, (1,) * (len(shape) - len(x.type.shape)) + x.type.shape) for x in op.operands]
            )
        match op:
            case ops.Rescale():
                return self.rescale(op, type)
            case ops.Table():
                return self.emit("table", [x, self.tensors[op.table]], type)
            case ops.Reduce(_, kind, axis):
                return self.emit(
                    f"reduce_{kind}",
                    [x],
                    type,
                    axis=f"{axis} : i32",
                    **{"nan_mode": PROPAGATE} if kind == "max" else {},
                )
            case ops.Gather(table, index):
                operands = self.shaped(table, (1, table.type.size, 1)), self.shaped(index, (1, index.type.size))
                return self.reshape(self.emit("gather", operands, _type((1, index.type.size, 1), dtype)), shape, dtype)
            case ops.Pool(_, "max", window):
                return self.emit(
                    "max_pool2d",
                    [x],
                    type,
                    kernel=_array(window.size),
                    stride=_array(window.strides),
                    pad=_array(window.pads),
                    nan_mode=PROPAGATE,
                )
            case ops.QuantizedAveragePool(_, window, x_zero, zero):
                operands = x, self.const([x_zero], dtype), self.const([zero], dtype)
                return self.emit(
                    "avg_pool2d",
                    operands,
                    type,
                    kernel=_array(window.size),
                    stride=_array(window.strides),
                    pad=_array(window.pads),
                    acc_type="i32",
                )
            case ops.QuantizedMatMul(a, b, a_zero, b_zero):
                zeros = self.const([a_zero], a.type.dtype), self.const([b_zero], b.type.dtype)
                return self.emit("matmul", [x, self.tensors[b], *zeros], type)
            case ops.QuantizedLinear():
                return self.convolution(op, x, ops.Window((1, 1)), type)
            case ops.QuantizedConv():
                return self.convolution(op, x, op.window, type)
        raise AssertionError(f"{op!r} is not written as TOSA")

    def elementwise(self, op, type, operands):
        match op:
            case ops.Mul():
                return self.emit("mul", [*operands, self.const([0], DType.I8)], type)
            case ops.Maximum() | ops.Minimum():
                return self.emit(BINARY[op.__class__], operands, type, nan_mode=PROPAGATE)
        return self.emit(
            {**BINARY, ops.Abs: "abs", ops.Where: "select", ops.Cast: "cast"}[op.__class__], operands, type
        )

    def rescale(self, op, type):
        source = op.x.type.dtype
        operands = [
            *map(self.tensors.get, op.operands),
            self.const([op.x_zero], source),
            self.const([op.zero], op.dtype),
        ]
        flags = {
            "scale32": op.multiplier_bits == 32,
            "per_channel": op.shift.type.size > 1,
            "input_unsigned": source is DType.U8,
            "output_unsigned": op.dtype is DType.U8,
        }
        rounding = f"#tosa.rounding_mode<{op.rounding.upper()}_ROUND>"
        y = self.emit(
            "rescale", operands, type, rounding_mode=rounding, **{k: str(v).lower() for k, v in flags.items()}
        )
        if op.low is op.high is None:
            return y
        if op.dtype is DType.I32:  # CLAMP takes only codes
            for operator, limit in zip(("maximum", "minimum"), op.limits, strict=True):
                limit = self.const(np.full([1] * len(op.type.shape), limit), DType.I32)
                y = self.emit(operator, [y, limit], type, nan_mode=PROPAGATE)
            return y
        low, high = (f"{limit} : {op.dtype}" for limit in op.limits)
        return self.emit("clamp", [y], type, min_val=low, max_val=high, nan_mode=PROPAGATE)

    def convolution(self, op, image, window, type):
        weight, groups = op.weight.tensor.values(), getattr(op, "groups", 1)
        weight = weight.reshape(len(weight), *window.size, -1)
        if groups > 1:  # [height, width, channels, outputs of each]
            weight = weight.reshape(groups, -1, *window.size).transpose(2, 3, 0, 1)
        bias = self.tensors[op.bias] if op.bias else self.const([0], op.dtype)
        weight_zero = op.weight_zero.tensor.values().ravel() if op.weight_zero else [0]
        zeros = self.const([op.x_zero], op.x.type.dtype), self.const(weight_zero, DType.I8)
        geometry = {"pad": _array(window.pads), "stride": _array(window.strides), "dilation": _array(window.dilations)}
        operator, operands = (
            "depthwise_conv2d" if groups > 1 else "conv2d",
            [image, self.const(weight, DType.I8), bias, *zeros],
        )
        return self.emit(
            operator, operands, type, **geometry, acc_type=ELEMENTS.get(op.dtype, op.dtype), local_bound="false"
        )
