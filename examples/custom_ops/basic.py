"""A schema and a kernel, registered with torch's dispatcher."""

import torch

from shims import CustomOp
from shims.torch import register_op

muladd = CustomOp("basic::muladd(Tensor a, Tensor b, float c=0.0) -> Tensor", parts=lambda a, b, c: a * b + c)


@muladd.kernel(dtypes="f32")
def muladd_cpu(a, b, c):
    return a * b + c


register_op(muladd)

if __name__ == "__main__":
    x = torch.arange(4.0)
    print(torch.ops.basic.muladd(x, x, 1.0))
