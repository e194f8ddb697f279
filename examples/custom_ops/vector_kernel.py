"""A kernel in the lane's vector layer. It replays among the lane's own launches, on its threads and without the GIL."""

from math import ceil

import torch

from shims import CustomOp, KernelLaunch, ops
from shims.torch import register_op
from shims.vector import LANES, load_some, routine, store_some, tanh

CHUNK = 1024 * LANES

soft_cap = CustomOp(
    "vector::soft_cap(Tensor x, float cap=30.0) -> Tensor", parts=lambda x, cap: ops.Tanh(x / cap) * cap
)


@routine
def soft_cap_chunk(chunk, x, cap, out, size):
    for i in range(chunk * CHUNK, min(size, (chunk + 1) * CHUNK), LANES):
        store_some(out + i, tanh(load_some(x + i, size - i) / cap) * cap, size - i)


@soft_cap.lowering("lane", dtypes="f32")
def on_the_lane(x, cap, out):
    size = x.type.size  # at the most rows: what lies past the last row of a run is never read
    return KernelLaunch(soft_cap_chunk, {"x": x, "cap": cap, "out": out, "size": size}, chunks=ceil(size / CHUNK))


register_op(soft_cap)

if __name__ == "__main__":
    print(torch.ops.vector.soft_cap(torch.tensor([0.0, 1.0, 1000.0]), cap=2.0))
