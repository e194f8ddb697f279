"""The chip's kernels. Classes that have none yet are emulated, as the contract says."""

from collections.abc import Sequence
from math import ceil

from shims import ClassId, HostLink, KernelLaunch, Launch, Op, Plain, Site, TensorType, ops
from shims.vector import F32, LANES, Ptr, fma, load_some, routine, store_some, total, zeros

Ints = tuple[int, ...]


class Kernels(HostLink):
    def lowers(self, cls: ClassId) -> bool:
        return cls in {ClassId.PRODUCT}

    def lower(self, op: Op, at: Site) -> Sequence[Launch]:
        match op:
            case ops.Linear() | ops.MatMul():
                return [lower_product(op, at)]
            case _:
                return super().lower(op, at)


def lower_product(op: ops.Linear | ops.MatMul, at: Site) -> KernelLaunch:
    a, b = op.operands
    *leading, n = shape = (1, *op.type.shape)
    *batch, pitch, _ = steps(b.type, len(shape))
    return KernelLaunch(
        product,
        {
            "a": at[a],
            "b": at[b],
            "out": at.results[0],
            "leading": tuple(leading),
            "a_steps": steps(a.type, len(shape)),
            "b_steps": (*batch, 0),
            "out_steps": steps(op.type, len(shape)),
            "n": n,
            "k": a.type.shape[-1],
            "pitch": pitch,
            "transposed": isinstance(op, ops.Linear),
        },
        chunks=ceil(op.type.capacity[-1] / LANES),
    )


def steps(type: TensorType, rank: int) -> Ints:
    """Strides in elements, as if broadcast to this rank."""
    own = (0 if size == 1 else stride for size, stride in zip(type.shape, Plain.of(type).strides, strict=True))
    return (*[0] * (rank - len(type.shape)), *own)


@routine
def product(
    chunk: int,
    a: Ptr,
    b: Ptr,
    out: Ptr,
    leading: Ints,
    a_steps: Ints,
    b_steps: Ints,
    out_steps: Ints,
    n: int,
    k: int,
    pitch: int,
    transposed: int,
) -> None:
    """Each row x[k] of a, by its matrix w[k, n] or w[n, k] of b. A chunk is LANES columns of the result."""
    first, rows = chunk * LANES, 1
    for size in leading:
        rows *= size
    for row in range(rows if first < n else 0):
        x, w, y, rest = a, b, out, row
        for axis in range(len(leading)):
            rest, index = divmod(rest, leading[axis])
            x, w, y = x + index * a_steps[axis], w + index * b_steps[axis], y + index * out_steps[axis]
        if transposed:
            for j in range(first, min(n, first + LANES)):
                sums = zeros(F32)
                for i in range(0, k, LANES):
                    sums = fma(load_some(x + i, k - i), load_some(w + j * pitch + i, k - i), sums)
                y[j] = total(sums)
        else:
            sums = zeros(F32)
            for i in range(k):
                sums = fma(x[i], load_some(w + i * pitch + first, n - first), sums)
            store_some(y + first, sums, n - first)
