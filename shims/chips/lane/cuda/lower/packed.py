"""Launches for matmuls by packed weights."""

from typing import cast

from numerics import DType, ShimsError
from registry import ops
from registry.ir import Site
from shims.chips.lane.backend import Lane
from shims.chips.lane.cuda.kernels import gemv, tiles
from shims.chips.lane.cuda.kernels.epilogue import Scheme
from shims.chips.lane.cuda.launches import Arguments, Blocks, CudaLaunch, Fixed, Size
from shims.chips.lane.cuda.lower.rows import words_in
from shims.chips.lane.knobs import CudaKnobs
from shims.chips.lane.loops import count
from shims.chips.lane.shapes import GEMV_ROWS, GemvForm, LinearOp, gemm_shape, weights_of
from shims.runtime.launches import Pointer

NULL = Pointer(None, DType.F32)


def _per_warp(lane: Lane[CudaKnobs], gemm: GemvForm) -> int:
    if (rows := lane.per_warp(gemm)) not in (1, 2, 4):
        raise ShimsError(f"per_warp() answered {rows}; a warp takes 1, 2 or 4 rows")
    return rows


def _label(name: str, scheme: Scheme, per_warp: int = 1) -> str:
    reads = ("f32", "one word", "two words")[scheme.reads]
    sharing = f", {per_warp} rows a warp" if per_warp > 1 else ""
    return f"{'gated_' if scheme.gate else ''}{name}[{scheme.format}, {reads}{sharing}]"


def matmul(op: LinearOp, at: Site, gemm: GemvForm, lane: Lane[CudaKnobs]) -> list[CudaLaunch]:
    x, *weights = at.operands[: 1 + len(weights_of(op))]
    gate = op.activation if isinstance(op, ops.GatedLinear) else None
    scheme, rows = Scheme(gemm.format, words_in(x.type), words_in(op.types[0]), gate), count(x.type.shape[:-1])
    biases = op.biases if isinstance(op, ops.MergedLinear) else (getattr(op, "bias", None),)
    widths = [out.type.capacity[-1] for out in at.results]
    arguments: Arguments = {
        "x": x,
        "rows": rows,
        "k": gemm.k,
        "gate": weights.pop(0) if gate else None,
        "matrices": tuple(
            zip(weights, (NULL if bias is None else at[bias] for bias in biases), at.results, widths, strict=True)
        ),
        "residual": at.operands[-1] if isinstance(op, ops.LinearEpilogue) and op.residual is not None else NULL,
        "scheme": Fixed(scheme),
    }

    def blocks(band: int, span: int) -> tuple[Blocks, Blocks]:
        return Blocks((rows,), band), Blocks((sum(-(-n // span) for n in widths),))

    if lane.on_tensor_cores(gemm) if scheme.reads else gemm.rows > GEMV_ROWS and not lane.batch:
        grid, label = blocks(tiles.TILE, tiles.span_of(scheme)), _label("mma" if scheme.reads else "tile", scheme)
        return [CudaLaunch(tiles.gemm, arguments, grid, shared=4 * tiles.staged_words(scheme), label=label)]
    arguments["per_warp"] = Fixed(per_warp := _per_warp(lane, gemm))
    grid, label = blocks(1, gemv.span_of(scheme, per_warp)), _label("gemv", scheme, per_warp)
    return [CudaLaunch(gemv.gemv, arguments, grid, shared=4 * sum(gemv.STAGED), label=label)]


def routed(operands: Arguments, results: tuple[Size, ...], gemm: GemvForm, reads: int, per_warp: int) -> CudaLaunch:
    """`results` multiply to the rows of the result."""
    scheme = Scheme(gemm.format, reads)
    spans = max(1, -(-gemm.n // gemv.span_of(scheme, per_warp)))
    sizes: Arguments = {"k": gemm.k, "n": gemm.n, "spans": spans, "scheme": Fixed(scheme), "per_warp": Fixed(per_warp)}
    label = _label("routed_gemv", scheme, per_warp)
    return CudaLaunch(gemv.routed_gemv, {**operands, **sizes}, (Blocks((*results, spans)),), label=label)


def experts(op: ops.ExpertLinear, at: Site, lane: Lane[CudaKnobs]) -> list[CudaLaunch]:
    (x, stack, chosen), gemm = at.operands, cast(GemvForm, gemm_shape(op))
    sharing = chosen.type.shape[1] if len(x.type.shape) == 2 else 1
    operands: Arguments = {"x": x, "sharing": sharing, "stack": stack, "count": stack.type.shape[0], "chosen": chosen}
    operands["out"] = at.results[0]
    return [routed(operands, chosen.type.shape, gemm, words_in(x.type), _per_warp(lane, gemm))]
