"""The chip's answers. The planner works from these alone."""

from collections.abc import Sequence
from typing import Literal, assert_never

from pydantic import BaseModel, ConfigDict, Field
from shims import (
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
    Refuse,
    Support,
    TensorGraph,
    ops,
)

from released_chip.link import Kernels

# Named one by one, so that an op added to an old class is refused until you have looked at it.
KNOWN = {
    *(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Maximum, ops.Minimum, ops.Neg, ops.Abs, ops.Cast, ops.Where),
    *(ops.Exp, ops.Log, ops.Sqrt, ops.Tanh, ops.Sigmoid, ops.Erf, ops.Less, ops.Equal, ops.And, ops.Or, ops.Not),
    *(ops.Sin, ops.Cos, ops.Floor, ops.Round),
    *(ops.Reshape, ops.Transpose, ops.Slice, ops.Concat, ops.Broadcast, ops.LastRow, ops.Copy),
    *(ops.Reduce, ops.Linear, ops.MatMul, ops.Gather, ops.Scatter, ops.Quantize),
}


class Knobs(BaseModel):
    """Set with `--knob name=value`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    cache_precision: Literal["f32", "f16", "bf16"] = Field(default="f32", description="how keys and values are kept")
    threads: int = Field(default=1, ge=1, le=256, description="threads that run a kernel")


class Chip:
    def __init__(self, knobs: Knobs | None = None) -> None:
        self.knobs = knobs or Knobs()

    def name(self) -> str:
        return f"released_chip:{self.knobs.cache_precision}"

    def supports(self, cls: ClassId) -> Support:
        """Name every class, with no catch-all: mypy then fails here when chip-shims gains one."""
        match cls:
            case ClassId.ELEMENTWISE | ClassId.REDUCE | ClassId.PRODUCT | ClassId.MOVE:
                return Native()
            case ClassId.GATHER | ClassId.SCATTER | ClassId.QUANTIZE:
                return Native()
            case ClassId.ACTIVATION | ClassId.SOFTMAX | ClassId.RMS_NORM | ClassId.LAYER_NORM:
                return Decompose()
            case ClassId.TOP_K | ClassId.EXPERT_PRODUCT | ClassId.CAUSAL_CONV | ClassId.GATED_DELTA:
                return Decompose()
            case ClassId.ROTATION | ClassId.ATTENTION | ClassId.LATENT_ATTENTION | ClassId.EXPANDED_ATTENTION:
                return Decompose()
            case ClassId.ADD_NORM | ClassId.NORM_QUANT | ClassId.ROTATE_WRITE | ClassId.ELEMENTWISE_CHAIN:
                return Decompose()
            case ClassId.PRODUCT_EPILOGUE | ClassId.MERGED_PRODUCT | ClassId.GATED_PRODUCT | ClassId.GATED_QUANT:
                return Decompose()
            case ClassId.DECODE_ATTENTION | ClassId.PREFILL_ATTENTION | ClassId.ATTENTION_QUANT:
                return Decompose()
            case ClassId.CONVOLUTION | ClassId.POOLING | ClassId.MASKED_ATTENTION | ClassId.INTEGER_PRODUCT:
                return Decompose()
            case ClassId.PRODUCT_CHAIN | ClassId.CUSTOM:
                return Decompose()
            case _:
                assert_never(cls)

    def fits(self, op: Op, g: TensorGraph) -> Fits | Refuse:
        """Asked of each op in a native class. A refusal names the limit, and reports repeat it."""
        if type(op) not in KNOWN:
            return Refuse(f"it does not know the op {op.mnemonic}")
        for value in (*op.operands, *op.results):
            if value.type.dtype in (DType.F64, DType.E4M3):
                return Refuse(f"it has no {value.type.dtype} arithmetic")
        if any(operand.type.quant for operand in op.operands):
            return Refuse("it reads no quantized operand")
        return Fits()

    def activation(self, consumer: Op, operand: int, g: TensorGraph) -> QuantFormat | None:
        """Answer with a format, such as `shims.ONE_WORD`, to have that operand quantized."""
        return None

    def rules(self) -> Sequence[tuple[Position, ChipRule]]:
        return ()

    def numerics(self) -> Contract | None:
        """Unless it says otherwise, a contract means f32 operands, sums and results."""
        return Contract(name="F32", cache=Kept(self.knobs.cache_precision))

    def link(self) -> Link:
        return Kernels(self.knobs.threads)
