"""A list of torch calls, recorded once. It runs eagerly, exports as a module, and is written out as an ONNX model."""

from typing import NamedTuple

import numpy as np
import torch
from onnx import helper, numpy_helper
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class Name(str):
    """Of a tensor: the input `x`, a weight, or the result of a call."""


class Call(NamedTuple):
    result: Name
    function: object
    args: tuple
    kwargs: dict


class Recorder(TorchFunctionMode):
    """A tensor that no call gave is a weight."""

    def __init__(self, x):
        super().__init__()
        self.calls, self.weights, self.names = [], {}, {x: Name("x")}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            named = tree_map_only(torch.Tensor, self._name, (args, kwargs or {}))
            self.names[result] = Name(f"t{len(self.calls)}")
            self.calls.append(Call(self.names[result], function, *named))
        return result

    def _name(self, tensor):
        if tensor not in self.names:
            self.names[tensor] = Name(f"w{len(self.weights)}")
            self.weights[self.names[tensor]] = tensor
        return self.names[tensor]


class Program(torch.nn.Module):
    def __init__(self, recorder, outputs):
        super().__init__()
        self.calls, self.outputs = recorder.calls, outputs
        for name, weight in recorder.weights.items():
            self.register_buffer(str(name), weight)

    def forward(self, x):
        values = {"x": x, **dict(self.named_buffers())}
        for call in self.calls:
            args, kwargs = tree_map_only(Name, values.__getitem__, (call.args, call.kwargs))
            values[call.result] = call.function(*args, **kwargs)
        return tuple(values[name] for name in self.outputs)

    def __str__(self):
        weights = [f"{name}: {list(weight.shape)}" for name, weight in self.named_buffers()]
        calls = [f"{call.result} = {call.function.__name__}{call.args} {call.kwargs or ''}" for call in self.calls]
        return "\n".join([*weights, *calls, f"return {self.outputs}"])

    def as_onnx(self, shape):
        nodes, constants = [], {name: weight.numpy() for name, weight in self.named_buffers()}

        def node(op_type, *inputs, **attributes):
            """A number becomes an f32 constant, and a list one of i64."""
            names = [each if isinstance(each, Name) else f"c{len(nodes)}_{n}" for n, each in enumerate(inputs)]
            for name, each in zip(names, inputs, strict=True):
                if name is not each:
                    constants[name] = np.array(each, np.int64 if isinstance(each, list | tuple) else np.float32)
            nodes.append(helper.make_node(op_type, names, [result := Name(f"n{len(nodes)}")], **attributes))
            return result

        for call in self.calls:
            IN_ONNX[call.function.__name__.strip("_")](node, *call.args, **call.kwargs)
            nodes[-1].output[0] = call.result
        graph = helper.make_graph(
            nodes,
            "random",
            [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype("f4")), shape)],
            [helper.make_empty_tensor_value_info(name) for name in self.outputs],
            [numpy_helper.from_array(array, name) for name, array in constants.items()],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 23)])


def _plain(op_type):
    return lambda node, *inputs: node(op_type, *inputs)


def _reduction(op_type):
    return lambda node, x, axis, keepdim: node(op_type, x, [axis], keepdims=int(keepdim))


def _convolution(node, x, weight, stride=1, padding=0, groups=1):
    return node("Conv", x, weight, strides=[stride] * 2, pads=[padding] * 4, group=groups)


IN_ONNX = {
    **{name: _plain(name.title()) for name in ("add", "sub", "mul", "div", "pow", "neg", "abs", "where", "relu")},
    **{name: _plain(name.title()) for name in ("exp", "erf", "tanh", "sigmoid", "sqrt", "cos", "sin")},
    "reshape": _plain("Reshape"),
    "expand": _plain("Expand"),
    "maximum": _plain("Max"),
    "gt": _plain("Greater"),
    "isnan": _plain("IsNaN"),
    "matmul": _plain("MatMul"),
    "sum": _reduction("ReduceSum"),
    "mean": _reduction("ReduceMean"),
    "amax": _reduction("ReduceMax"),
    "conv2d": _convolution,
    "rsub": lambda node, x, other: node("Sub", other, x),
    "rdiv": lambda node, x, other: node("Div", other, x),
    "rsqrt": lambda node, x: node("Reciprocal", node("Sqrt", x)),
    "gelu": lambda node, x: node("Gelu", x),
    "permute": lambda node, x, order: node("Transpose", x, perm=order),
    "narrow": lambda node, x, axis, start, length: node("Slice", x, [start], [start + length], [axis]),
    "cat": lambda node, pieces, axis: node("Concat", *pieces, axis=axis),
    "softmax": lambda node, x, axis: node("Softmax", x, axis=axis),
    "rms_norm": lambda node, x, shape, gain, eps: node("RMSNormalization", x, gain, epsilon=eps),
}
