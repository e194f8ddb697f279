"""The cube's answers."""

from collections.abc import Sequence
from typing import assert_never

from shims import (
    ANY_LAYOUT,
    Approximation,
    Arithmetic,
    AttentionNumerics,
    Before,
    ChipRule,
    ClassId,
    Contract,
    Decompose,
    DType,
    Fits,
    Kept,
    Link,
    Native,
    Op,
    Position,
    QuantFormat,
    Rates,
    Refuse,
    ShimsError,
    Support,
    TensorGraph,
    ops,
)
from shims.chips.cube import limits
from shims.chips.cube.knobs import CubeKnobs
from shims.chips.cube.layouts import CODES, HALVES, M0, NZ
from shims.chips.cube.rules import absorb_transpose, transpose_at_load
from shims.chips.cube.tiles import KEY_TILE

CUBE, VECTOR = "cube", "vector"
CLOCK = 1e9
TWENTY_BITS = Approximation(relative=2.0**-20)
WAVE = Approximation(absolute=2.0**-30)
ARITHMETIC = Arithmetic(
    functions={"sin": WAVE, "cos": WAVE, **dict.fromkeys(("exp", "log", "tanh", "sigmoid", "erf"), TWENTY_BITS)}
)


class CubeShim:
    """A cube unit for matmuls and a vector unit for the rest, played by numba kernels on the host."""

    def __init__(self, knobs: CubeKnobs | None = None) -> None:
        if not isinstance(knobs, CubeKnobs | None):
            raise ShimsError(f"CubeShim takes CubeKnobs(...), not {type(knobs).__name__}")
        self.knobs = knobs or CubeKnobs()

    def name(self) -> str:
        return f"cube-npu:{self.knobs.products.title()}"

    def supports(self, cls: ClassId) -> Support:
        match cls:
            case (
                ClassId.ELEMENTWISE | ClassId.REDUCE | ClassId.PRODUCT | ClassId.MOVE | ClassId.GATHER
                | ClassId.SCATTER | ClassId.QUANTIZE | ClassId.RMS_NORM | ClassId.ATTENTION
                | ClassId.ADD_NORM | ClassId.NORM_QUANT | ClassId.PREFILL_ATTENTION | ClassId.CUSTOM
            ):  # fmt: skip
                return Native()
            case (
                ClassId.ACTIVATION | ClassId.SOFTMAX | ClassId.LAYER_NORM | ClassId.ROTATION
                | ClassId.CAUSAL_CONV | ClassId.GATED_DELTA
                | ClassId.TOP_K | ClassId.EXPERT_PRODUCT | ClassId.SCATTER_REDUCE
                | ClassId.PRODUCT_EPILOGUE | ClassId.MERGED_PRODUCT | ClassId.GATED_PRODUCT | ClassId.GATED_QUANT
                | ClassId.ROTATE_WRITE | ClassId.DECODE_ATTENTION | ClassId.ATTENTION_QUANT | ClassId.ELEMENTWISE_CHAIN
                | ClassId.CONVOLUTION | ClassId.POOLING | ClassId.MASKED_ATTENTION | ClassId.INTEGER_PRODUCT
                | ClassId.QUANTIZED_PRODUCT | ClassId.FIXED_POINT | ClassId.FIXED_POINT_CHAIN | ClassId.AFFINE
                | ClassId.LATENT_ATTENTION | ClassId.EXPANDED_ATTENTION | ClassId.PRODUCT_CHAIN
            ):  # fmt: skip
                return Decompose()
            case _:
                assert_never(cls)

    def fits(self, op: Op, g: TensorGraph) -> Fits | Refuse:
        knobs = self.knobs
        match op.cls:
            case ClassId.PRODUCT:
                fit, why = Fits(CUBE, (NZ, NZ), (NZ,)), limits.matmul(op, knobs)
            case ClassId.PREFILL_ATTENTION:
                fit, why = Fits(CUBE), limits.soft_cap(op) or limits.heads_in_fractals(op, knobs)
            case ClassId.ATTENTION:
                fit, why = Fits(VECTOR), limits.soft_cap(op) or limits.heads_in_vectors(op, knobs)
            case ClassId.ELEMENTWISE:
                fit, why = _carrying(op), limits.instruction(op)
            case ClassId.QUANTIZE:
                fit, why = _carrying(op), limits.whole_row(op, knobs) if op.type.quant == CODES else None
            case ClassId.RMS_NORM | ClassId.ADD_NORM:
                fit, why = _carrying(op), limits.whole_row(op, knobs)
            case ClassId.NORM_QUANT:
                fit, why = _carrying(op), limits.fused_cast(op) or limits.whole_row(op, knobs)
            case ClassId.REDUCE | ClassId.MOVE:
                fit, why = _by_rows(op), None
            case ClassId.GATHER:
                fit, why = Fits(VECTOR), limits.table(op.operands[0], knobs)
            case ClassId.SCATTER:
                fit, why = Fits(VECTOR), None
            case ClassId.CUSTOM:
                assert isinstance(op, ops.Custom)
                fit, why = Fits(VECTOR), op.refusal("cube")
            case _:
                return Refuse("it runs only the parts")
        why = limits.types(op, knobs) or why
        return Refuse(why) if why else fit

    def activation(self, consumer: Op, operand: int, g: TensorGraph) -> QuantFormat | None:
        if consumer.cls is not ClassId.PRODUCT:
            return None
        format = limits.matmul_format(consumer, self.knobs)
        return None if format == HALVES and consumer.operands[operand].type.dtype is DType.F16 else format

    def rules(self) -> Sequence[tuple[Position, ChipRule]]:
        return [(Before("last_row"), transpose_at_load), (Before("last_row"), absorb_transpose)]

    def numerics(self) -> Contract | None:
        return Contract(
            name=self.knobs.products.title(),
            cache=Kept.F16,
            attention=AttentionNumerics(queries=HALVES, keys_values=HALVES, weights=HALVES, key_tile=KEY_TILE),
            default=ARITHMETIC,
        )

    def rates(self) -> Rates:
        """Of an imaginary chip that multiplies two fractals in a cycle. They describe no hardware, nor this host."""
        return Rates(
            memory_bytes=100 * CLOCK,
            float_ops=2 * M0**3 * CLOCK,
            int8_ops=4 * M0**3 * CLOCK,
            engine_ops={VECTOR: 128 * CLOCK},
            transfer_bytes=16 * CLOCK,
            launches=CLOCK / 1000,
            transfers=CLOCK / 10_000,
        )

    def link(self) -> Link:
        from shims.chips.cube.link import CubeLink  # this loads numba

        return CubeLink(self.knobs)


def _carrying(op: Op) -> Fits:
    """The result's layout is that of the operands of its shape. Those that are broadcast are plain."""
    shape = op.types[0].shape
    operands = tuple(ANY_LAYOUT if x.type.shape == shape else None for x in op.operands)
    return Fits(VECTOR, operands, (ANY_LAYOUT,) * len(op.types))


def _by_rows(op: Op) -> Fits:
    """Only what leaves each row whole can read fractals."""
    match op:
        case ops.Reduce(x, _, axis) if axis == len(x.type.shape) - 1:
            return Fits(VECTOR, (ANY_LAYOUT,))
        case ops.LastRow(x) if len(x.type.shape) > 1:
            return Fits(VECTOR, (ANY_LAYOUT,), (ANY_LAYOUT,))
    return Fits(VECTOR)
