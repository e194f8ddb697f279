"""A C function from a shared library, bound directly: torch's dispatcher never sees the call."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from shims import CustomOp, c_function
from shims.torch import direct

with TemporaryDirectory() as folder:  # a package would ship the library
    library = Path(folder, "libaxpy.so")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("axpy.c"), "-o", library], check=True)
    in_c = c_function(library, "void axpy(float a, const float *x, const float *y, float *out, int64_t n)")

axpy = CustomOp("bound::axpy(float a, Tensor x, Tensor y) -> Tensor", parts=lambda a, x, y: a * x + y)


@axpy.kernel(dtypes="f32")
def axpy_cpu(a, x, y, out):
    in_c(a, x, y, out, out.size)


on_tensors = direct(axpy)

if __name__ == "__main__":
    x = torch.arange(4.0)
    print(on_tensors(2.0, x, x))
