"""Launches and scratch for matmuls, and for attention."""

from dataclasses import dataclass
from math import prod

from shims import Argument, DType, KernelLaunch, Pointer, Site, TensorType, ops
from shims.chips.cube.kernels import attention, instructions, matmul
from shims.chips.cube.knobs import CubeKnobs
from shims.chips.cube.layouts import CODES, Fractal
from shims.chips.cube.tiles import SUM_BYTES, Tile, sides
from shims.chips.cube.vector_unit import copy
from shims.chips.cube.views import MOST_CHUNKS, View


@dataclass(frozen=True)
class Gemm:
    """Its scratch holds a buffer of sums for each chunk; then, for `MatMul`, the right operand as [..., n, k]."""

    op: ops.Linear | ops.MatMul
    knobs: CubeKnobs

    @property
    def scratch(self) -> int:
        return self._sums_bytes + (self._turned.nbytes if isinstance(self.op, ops.MatMul) else 0)

    def launches(self, at: Site) -> list[KernelLaunch]:
        left, right = at.operands
        x, w, out, tile = View.of(left), View.of(right), View.of(at.results[0]), self._tile
        launches = []
        if isinstance(self.op, ops.MatMul):
            *leading, down, across = range(len(w.axes))
            turned = View.over(at.scratch.part(self._sums_bytes, self._turned.nbytes), self._turned)
            launches.append(copy(w.transposed([*leading, across, down]), turned, "transpose_fractals"))
            w = turned
        *batch, m, n = (axis.size for axis in out.axes)
        k, none = left.type.shape[-1], View(Pointer(None, DType.F32), ())
        x_scales, w_scales = map(View.of_scales, at.operands) if self._coded else (none, none)
        arguments: dict[str, Argument] = {
            "chunks": self._chunks,
            "shape": out.shape,
            "k": k,
            "tile": (tile.m, tile.n, tile.k),
            "x": x.broadcast((*batch, m, k)).matrices,
            "w": w.broadcast((*batch, n, k)).matrices,
            "multiply": matmul.by_codes if self._coded else matmul.by_halves,
            "buffers": Pointer(at.scratch, DType.I32 if self._coded else DType.F32),
            "x_scales": x_scales.broadcast((*batch, m, 1)).matrices,
            "w_scales": w_scales.start,
            "out": out.matrices,
        }
        label = f"product[{x.start.dtype} in tiles of {tile.m}x{tile.n}x{tile.k}]"
        return [*launches, KernelLaunch(matmul.gemm, arguments, self._chunks, label=label)]

    @property
    def _coded(self) -> bool:
        return self.op.operands[0].type.quant == CODES

    @property
    def _tile(self) -> Tile:
        return Tile.of(self.op, DType.I8 if self._coded else DType.F16, self.knobs)

    @property
    def _chunks(self) -> int:
        (m, n, _), tile = sides(self.op), self._tile
        return min(prod(self.op.type.capacity[:-2]) * -(-m // tile.m) * -(-n // tile.n), MOST_CHUNKS)

    @property
    def _sums_bytes(self) -> int:
        return self._chunks * self._tile.m * self._tile.n * SUM_BYTES

    @property
    def _turned(self) -> Fractal:
        *leading, k, n = self.op.operands[1].type.shape
        return Fractal(TensorType((*leading, n, k), DType.F16), DType.F16)


def attention_scratch(op: ops.Attention | ops.PrefillAttention) -> int:
    return prod(op.type.capacity[1:]) * SUM_BYTES


def attend(op: ops.Attention | ops.PrefillAttention, at: Site) -> list[KernelLaunch]:
    """In f16 on the cube unit. What that unit refuses stays with the vector unit, which rounds no operand."""
    on_cube = isinstance(op, ops.PrefillAttention)
    _, heads, width = op.type.capacity
    arguments: dict[str, Argument] = {
        "rows": op.type.shape[0],
        "sizes": (heads, *op.keys.type.capacity, width),
        **dict(zip(("queries", "keys", "values", "start", "stop"), at.operands, strict=True)),
        "scale": float(op.scale),
        "rounded": instructions.cast_to(DType.F16) if on_cube else instructions.same,
        "buffers": Pointer(at.scratch, DType.F32),
        "out": at.results[0],
    }
    return [KernelLaunch(attention.attend, arguments, heads, label=f"attend[{'f16' if on_cube else 'f32'}]")]
