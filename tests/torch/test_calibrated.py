"""A calibration that was made for an exported module serves `torch.compile` too."""

import pytest
import torch
from torch import nn

import shims.torch
from tests.support.integer import PaperNpu, min_max, sqnr


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(16, 16)

    def forward(self, large, small):
        return self.dense(small).relu() + large


@pytest.mark.parametrize("make", [TwoInputs, lambda: nn.Sequential(nn.Linear(16, 8), nn.GELU())])
def test_a_compiled_module_runs_in_integers(make):
    torch.manual_seed(0)
    torch.compiler.reset()
    module = make().eval()
    args = (torch.randn(4, 16) * 5, torch.randn(4, 16))[: 1 + isinstance(module, TwoInputs)]
    graph = shims.torch.export(module, args)
    calibration = min_max(graph, {x.key: arg.numpy() for x, arg in zip(graph.inputs, args, strict=True)})
    options = {"chip": PaperNpu(), "calibration": calibration}
    with torch.no_grad():
        got, wanted = torch.compile(module, backend=shims.torch.backend, options=options)(*args), module(*args)
    assert 33 < sqnr(got.numpy(), wanted.numpy()) < 60
