"""Two ops with shape functions, joined as forward and backward by a `torch.autograd.Function`."""

import numpy as np
import torch

from shims import CustomOp, TensorType
from shims.torch import register_op


def one_for_each_row(x):
    return TensorType(x.shape[:-1], x.dtype)


def like_x(x, grad):
    if grad != one_for_each_row(x):
        raise ValueError("grad must hold a value for each row of x")
    return x


energy = CustomOp(
    "function::energy(Tensor x) -> Tensor",
    shape=one_for_each_row,
    meaning=lambda x: (x * x).sum(-1),
    error=lambda x: x.shape[-1] * (x * x).sum(-1),  # each of the terms may be rounded that many times
)
energy_backward = CustomOp(
    "function::energy_backward(Tensor x, Tensor grad) -> Tensor",
    shape=like_x,
    meaning=lambda x, grad: 2 * x * grad[..., None],
    error=lambda x, grad: abs(2 * x * grad[..., None]),
    sample=lambda rows, width: {"x": (rows, width), "grad": (rows,)},
)


@energy.kernel(dtypes=["f32", "f64"])
def energy_cpu(x, out):
    np.einsum("...i,...i->...", x, x, out=out)


@energy_backward.kernel(dtypes=["f32", "f64"])
def energy_backward_cpu(x, grad, out):
    np.multiply(2 * x, grad[..., None], out=out)


register_op(energy)
register_op(energy_backward)


class Energy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.ops.function.energy(x)

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.function.energy_backward(*ctx.saved_tensors, grad)


if __name__ == "__main__":
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    Energy.apply(x).sum().backward()
    print(x.grad)
