"""An NPU with no float arithmetic. It imports only the public API, as a chip from outside would."""

from collections.abc import Sequence
from typing import Literal, assert_never

from pydantic import BaseModel, ConfigDict, Field

from shims import (
    ChipRule,
    ClassId,
    Contract,
    Decompose,
    Fits,
    FixedPoint,
    LaneShim,
    Link,
    Native,
    Op,
    Position,
    QuantFormat,
    Refuse,
    RuleGraph,
    ShimsError,
    Support,
    TensorGraph,
    ops,
)

NO_FLOATS = Refuse("it has no float arithmetic")


class IntegerKnobs(BaseModel):
    """The widths of the codes, and how a rescale rounds."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    activation_bits: Literal[8, 16] = Field(default=8, description="8 bits with a zero point, or 16 without")
    weight_bits: Literal[4, 8] = Field(default=8, description="the width of a weight")
    weight_block: int = Field(default=0, ge=0, description="weights that share a scale; 0 for all of an output's")
    rounding: Literal["single", "double"] = Field(default="single", description="of a rescale, as in TOSA")
    multiplier_bits: Literal[16, 32] = Field(default=32, description="the width of a rescale's multiplier")


class IntegerShim:
    """Static scales, integer sums, a rescale and tables, played by the lane's kernels on the host."""

    def __init__(self, knobs: IntegerKnobs | None = None) -> None:
        if not isinstance(knobs, IntegerKnobs | None):
            raise ShimsError(f"IntegerShim takes IntegerKnobs(...), not {type(knobs).__name__}")
        self.knobs = knobs = knobs or IntegerKnobs()
        self._lane = LaneShim()
        bits, block = knobs.activation_bits, knobs.weight_block
        self._activations = QuantFormat(scale_by="tensor", bits=bits, zero_point=bits == 8, static=True)
        self._weights = QuantFormat(
            scale_by="block" if block else "channel", block=block or 32, bits=knobs.weight_bits, static=True
        )

    def name(self) -> str:
        return f"integer-npu:{self._label}"

    def supports(self, cls: ClassId) -> Support:
        match cls:
            case (
                ClassId.QUANTIZED_PRODUCT | ClassId.FIXED_POINT | ClassId.FIXED_POINT_CHAIN | ClassId.INTEGER_PRODUCT
                | ClassId.ELEMENTWISE | ClassId.ELEMENTWISE_CHAIN | ClassId.REDUCE | ClassId.POOLING
                | ClassId.MOVE | ClassId.GATHER | ClassId.SCATTER
            ):  # fmt: skip
                return Native()
            case ClassId.SCATTER_REDUCE | ClassId.CUSTOM:
                return Decompose()
            case (
                ClassId.PRODUCT | ClassId.CONVOLUTION | ClassId.QUANTIZE | ClassId.AFFINE | ClassId.ACTIVATION
                | ClassId.SOFTMAX | ClassId.RMS_NORM | ClassId.LAYER_NORM | ClassId.ROTATION | ClassId.ATTENTION
                | ClassId.MASKED_ATTENTION | ClassId.LATENT_ATTENTION | ClassId.EXPERT_PRODUCT | ClassId.CAUSAL_CONV
                | ClassId.GATED_DELTA | ClassId.ADD_NORM | ClassId.NORM_QUANT | ClassId.PRODUCT_EPILOGUE
                | ClassId.MERGED_PRODUCT | ClassId.GATED_PRODUCT | ClassId.GATED_QUANT | ClassId.ROTATE_WRITE
                | ClassId.DECODE_ATTENTION | ClassId.PREFILL_ATTENTION | ClassId.EXPANDED_ATTENTION
                | ClassId.ATTENTION_QUANT | ClassId.PRODUCT_CHAIN | ClassId.TOP_K
            ):  # fmt: skip
                return NO_FLOATS
            case _:
                assert_never(cls)

    def fits(self, op: Op, g: TensorGraph) -> Fits | Refuse:
        values = (*op.operands, *op.results, *(op.body.ops if isinstance(op, ops.Chain) else ()))
        return NO_FLOATS if any(x.type.dtype.is_float for x in values) else self._lane.fits(op, g)

    def activation(self, consumer: Op, operand: int, g: TensorGraph) -> QuantFormat | None:
        """Every float is read as static codes, so the planner lowers the op to integer ones before it asks `fits`."""
        x = consumer.operands[operand]
        if not x.type.dtype.is_float:
            return None
        is_weight = isinstance(consumer, ops.Linear | ops.Conv) and operand == 1 and x in RuleGraph(g).constants
        return self._weights if is_weight else self._activations

    def rules(self) -> Sequence[tuple[Position, ChipRule]]:
        return ()

    def numerics(self) -> Contract | None:
        unit = FixedPoint(multiplier_bits=self.knobs.multiplier_bits, rounding=self.knobs.rounding)
        return Contract(name=self._label, fixed_point=unit, floats=False)

    def link(self) -> Link:
        return self._lane.link()

    @property
    def _label(self) -> str:
        return f"W{self.knobs.weight_bits}A{self.knobs.activation_bits}"
