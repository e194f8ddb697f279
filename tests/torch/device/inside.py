"""What the checks share. They run in a process of their own, since a process has room for one device."""

import copy

import torch
from torch.utils._pytree import tree_map_only


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), tree)


def same(function, *args, device="lane", **tolerances):
    """The function gives on the device what it gives on the CPU, and leaves its arguments alike."""
    ours, theirs = moved(args, device), moved(args, "cpu")
    got, expected = function(*ours), function(*theirs)
    tree_map_only(torch.Tensor, lambda x: _on(x, device), got)
    torch.testing.assert_close(moved((got, ours), "cpu"), (expected, theirs), equal_nan=True, **tolerances)


def _on(x, device):
    assert x.device.type == device


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def losses(model, device, optimizer, steps, x, y):
    """The loss at each step of training a copy of the model to tell the classes `y`."""
    model, x, y = copy.deepcopy(model).to(device), x.to(device), y.to(device)
    optimizer, found = optimizer(model.parameters()), []
    torch.manual_seed(1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return torch.tensor(found), moved(model.state_dict(), "cpu")
