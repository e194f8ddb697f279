"""Compiled constants round as eager mode's do, and ordinary gradients take one combining scatter."""

import pytest
import torch

from shims import ReferenceShim


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="shims", options={"chip": ReferenceShim(), "fallback": None})


def test_constants_round_at_each_step():
    class Indexing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("share", torch.tensor([0.7]))

        def forward(self, x):
            return x.index_select(0, (self.share * 10).long()) + torch.tensor([1, 0.5, 2]) // 0.1

    x = torch.arange(9.0)
    assert compiled(Indexing())(x).tolist() == Indexing()(x).tolist() == [16, 11, 26]


@pytest.mark.parametrize(
    ("make", "given"),
    [
        (
            lambda: torch.nn.Sequential(torch.nn.Conv2d(1, 6, 5), torch.nn.MaxPool2d(2)),
            lambda: torch.randn(16, 1, 28, 28),
        ),
        (lambda: torch.nn.Embedding(1000, 768), lambda: torch.randint(1000, (512,))),
    ],
    ids=["max pool", "embedding"],
)
def test_a_gradient_of_many_updates(make, given):
    torch.manual_seed(0)
    module, x = make(), given()
    ours, theirs = (
        torch.autograd.grad(each(x).square().mean(), list(module.parameters())) for each in (compiled(module), module)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
