"""Each of the six ways, in each place where one definition must work."""

import runpy
import shutil
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

import shims.onnx
from shims import LaneShim, check, conform, find_op, plan, why
from shims.torch import backend, direct, plans, register_op
from tests.support.custom import forgetting, graph_of

FOLDER = Path(__file__).parents[3] / "examples" / "custom_ops"
X, Y = torch.randn(2, 3, 37, generator=torch.Generator().manual_seed(0))


class Way(NamedTuple):
    op: str
    arguments: tuple
    in_torch: object
    """The oracle."""
    printed: str


WAYS = {
    "basic": Way("basic::muladd", (X, Y, 0.1), lambda a, b, c: a * b + c, "[ 1.,  2.,  5., 10.]"),
    "autograd_function": Way("function::energy", (X,), lambda x: x.square().sum(-1), "[6., 8.]"),
    "library_backward": Way("learned::scaled_square", (X, Y[0]), lambda x, gain: x**2 * gain, "[10., 20.]"),
    "structured": Way("structured::extremes", (X,), lambda x: tuple(x.aminmax(dim=-1)), "([1.]), tensor([3.])"),
    "vector_kernel": Way("vector::soft_cap", (X, 0.7), lambda x, cap: cap * (x / cap).tanh(), "0.9242, 2.0000"),
    "direct_binding": Way("bound::axpy", (0.1, X, Y), lambda a, x, y: y.add(x, alpha=a), "[0., 3., 6., 9.]"),
}


class Example:
    def __init__(self, name, printed, names):
        self.way, self.printed, self.names = WAYS[name], printed, names
        self.op, self.arguments = find_op(self.way.op), self.way.arguments
        self.graph, self.inputs = graph_of(self.op, *(x.numpy() if torch.is_tensor(x) else x for x in self.arguments))

    def agrees(self, results):
        wanted = self.way.in_torch(*self.arguments)
        if isinstance(results, dict):
            results, wanted = [*map(torch.from_numpy, results.values())], wanted if len(results) > 1 else [wanted]
        torch.testing.assert_close(results, wanted)


@pytest.fixture(scope="module", params=WAYS)
def example(request):
    """It is run as a script, and then imported."""
    if request.param == "direct_binding" and not shutil.which("cc"):
        pytest.skip("it needs a C compiler")
    printed = []
    with forgetting(FOLDER):
        runpy.run_path(str(FOLDER / f"{request.param}.py"), {"print": printed.append}, "__main__")
    with forgetting(FOLDER):
        sys.path.insert(0, str(FOLDER))
        yield Example(request.param, str(printed), vars(import_module(request.param)))


def test_it_prints_what_it_should(example):
    assert example.way.printed in example.printed


def test_in_a_graph(example):
    made = plan(example.graph, LaneShim())
    assert [(launch.cls, launch.emulated) for launch in made.launches] == [("custom", False)]
    example.agrees(made.run(example.inputs))


def test_in_why_check_and_conform(example):
    assert why(example.graph, LaneShim(), measure=True).ok and check(example.graph, LaneShim()).ok
    report = conform(LaneShim(), parts=["custom"], require_kernels=True)
    assert report.ok and not report.classes["custom"].decomposed, str(report)


def test_in_onnx(example, tmp_path):
    domain, _, name = example.op.name.partition("::")
    scalars = {
        key: x for key, x in zip(example.op.schema.names, example.arguments, strict=True) if isinstance(x, float)
    }
    node = helper.make_node(
        name.title().replace("_", ""), example.inputs, example.graph.outputs, domain=domain, **scalars
    )
    inputs = [helper.make_tensor_value_info(key, TensorProto.FLOAT, x.shape) for key, x in example.inputs.items()]
    graph = helper.make_graph([node], "one", inputs, map(helper.make_empty_tensor_value_info, node.output))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(domain, 1)])
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    example.agrees(plan(shims.onnx.load(tmp_path / "model.onnx"), LaneShim()).run(example.inputs))


def test_in_torch(example):
    op = register_op(example.op)
    example.agrees(op(*example.arguments))
    example.agrees(direct(example.op)(*example.arguments))
    learning = [
        x.clone().requires_grad_(bool(example.op.gradient)) if torch.is_tensor(x) else x for x in example.arguments
    ]
    assert set(torch.library.opcheck(op, tuple(learning)).values()) == {"SUCCESS"}


def test_under_torch_compile(example):
    op, before = register_op(example.op), plans()
    example.agrees(
        torch.compile(lambda *arguments: op(*arguments), backend=backend, fullgraph=True)(*example.arguments)
    )
    (made,) = (each for each in plans() if each not in before)
    assert [each.mnemonic for each in made.graph.ops] == [example.op.name]
    torch.compiler.reset()


@pytest.mark.parametrize("example", ["autograd_function", "library_backward"], indirect=True)
def test_gradients(example):
    function = example.names["Energy"].apply if "Energy" in example.names else register_op(example.op)
    assert torch.autograd.gradcheck(function, [x[..., :4].double().requires_grad_() for x in example.arguments])
    tensors = [x.clone().requires_grad_() for x in example.arguments]
    ways = torch.compile(lambda *x: function(*x), backend=backend, fullgraph=True), example.way.in_torch
    torch.testing.assert_close(*(torch.autograd.grad(way(*tensors).sum(), tensors) for way in ways))
    torch.compiler.reset()


@pytest.mark.parametrize("example", ["vector_kernel"], indirect=True)
def test_the_vector_kernel_is_a_native_launch_of_many_chunks(example):
    x = np.linspace(-99, 99, 40_001, dtype=np.float32)
    graph, inputs = graph_of(example.op, x)
    made = plan(graph, LaneShim())
    assert [launch.kernel for launch in made.launches] == ["soft_cap_chunk"]
    np.testing.assert_allclose(made.run(inputs)["y0"], 30 * np.tanh(x / 30), 1e-6)
