"""A shape function, and a backward that `register_op` hands to `torch.library`."""

import torch

from shims import CustomOp
from shims.torch import register_op


def like_x(x, gain):
    if (gain.shape, gain.dtype) != (x.shape[-1:], x.dtype):
        raise ValueError("gain must hold a value for each column of x")
    return x


scaled_square = CustomOp(
    "learned::scaled_square(Tensor x, Tensor gain) -> Tensor",
    shape=like_x,
    parts=lambda x, gain: x * x * gain,
    sample=lambda rows, width: {"x": (rows, width), "gain": (width,)},
)


@scaled_square.kernel(dtypes=["f32", "f64"])
def scaled_square_cpu(x, gain):
    return x * x * gain


@scaled_square.backward
def scaled_square_backward(x, gain, grad):
    return 2 * x * gain * grad, (x * x * grad).sum_to_size(gain.shape)


register_op(scaled_square)

if __name__ == "__main__":
    x, gain = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.ones(2, requires_grad=True)
    torch.ops.learned.scaled_square(x, gain).sum().backward()
    print(gain.grad)
