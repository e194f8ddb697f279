"""The examples of custom ops, on the device."""

import shutil
from importlib import import_module

import pytest
import torch

from shims import CustomOp, ShimsError
from shims.torch import register_op
from tests.examples.custom_ops.test_ways import FOLDER, WAYS
from tests.torch.device.inside import normal, same
from tests.torch.device.on_the_lane import device  # noqa: F401


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)


@pytest.mark.parametrize("name", WAYS)
def test_each_way(name):
    if name == "direct_binding" and not shutil.which("cc"):
        pytest.skip("it needs a C compiler")
    import_module(name)
    same(register_op(WAYS[name].op), *WAYS[name].arguments)


def test_gradients():
    energy, scaled = import_module("autograd_function").Energy.apply, import_module("library_backward").scaled_square

    def gradients(*tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(energy(register_op(scaled)(*leaves)).sum(), leaves)

    same(gradients, normal(5, 3).T, normal(5))


def test_the_chip_runs_its_own_kernel_or_says_why_not():
    op = CustomOp("on_device::twice(Tensor x) -> Tensor", meaning=lambda x: 2 * x)
    op.kernel("lane", dtypes="f32")(lambda x: x + 100)
    op.kernel("cpu", dtypes="f32")(lambda x: x + 200)
    twice, x = register_op(op), torch.zeros(1, device="lane")
    assert (twice(x).item(), twice(x.cpu()).item()) == (100, 200)
    with pytest.raises(ShimsError, match="the kernels of on_device::twice take f32, not i64"):
        twice(x.long())
