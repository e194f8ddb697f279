"""The simulator's answers: f32 and integer kernels for the base classes, and the rest decomposed."""

from collections.abc import Sequence
from typing import assert_never

from shims import (
    Approximation,
    Arithmetic,
    ChipRule,
    ClassId,
    Contract,
    Decompose,
    Fits,
    Link,
    Native,
    Op,
    Position,
    QuantFormat,
    Rates,
    Refuse,
    Support,
    TensorGraph,
)
from shims_simulator.device import HERTZ
from shims_simulator.knobs import SimulatorKnobs
from shims_simulator.link import SimulatorLink
from shims_simulator.lowering import ELEMENTWISE
from shims_simulator.wire import MOST_AXES, TYPES

LIBM = Approximation(relative=2**-48)
"""A few last places of a double."""
CONTRACT = Contract(
    name="Float32",
    default=Arithmetic(functions=dict.fromkeys(("exp", "log", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos"), LIBM)),
)


class SimulatorShim:
    def __init__(self, knobs: SimulatorKnobs | None = None) -> None:
        self.knobs = knobs or SimulatorKnobs()

    def name(self) -> str:
        return "simulator"

    def supports(self, cls: ClassId) -> Support:
        match cls:
            case ClassId.ELEMENTWISE | ClassId.REDUCE | ClassId.PRODUCT | ClassId.MOVE:
                return Native()
            case ClassId.GATHER | ClassId.SCATTER:
                return Native()
            case ClassId.QUANTIZE:
                return Refuse("the simulator has no quantized forms")
            case ClassId.ACTIVATION | ClassId.SOFTMAX | ClassId.RMS_NORM | ClassId.LAYER_NORM:
                return Decompose()
            case ClassId.TOP_K | ClassId.EXPERT_PRODUCT | ClassId.SCATTER_REDUCE:
                return Decompose()
            case (
                ClassId.ROTATION
                | ClassId.ATTENTION
                | ClassId.LATENT_ATTENTION
                | ClassId.EXPANDED_ATTENTION
                | ClassId.CAUSAL_CONV
                | ClassId.GATED_DELTA
            ):
                return Decompose()
            case ClassId.ADD_NORM | ClassId.PRODUCT_EPILOGUE | ClassId.MERGED_PRODUCT | ClassId.GATED_PRODUCT:
                return Decompose()
            case ClassId.ROTATE_WRITE | ClassId.DECODE_ATTENTION | ClassId.PREFILL_ATTENTION:
                return Decompose()
            case ClassId.ELEMENTWISE_CHAIN:
                return Decompose()
            case ClassId.NORM_QUANT | ClassId.GATED_QUANT | ClassId.ATTENTION_QUANT:
                return Refuse("the simulator has no quantized forms")
            case ClassId.QUANTIZED_PRODUCT | ClassId.FIXED_POINT | ClassId.FIXED_POINT_CHAIN | ClassId.AFFINE:
                return Decompose()
            case ClassId.CONVOLUTION | ClassId.POOLING | ClassId.MASKED_ATTENTION | ClassId.INTEGER_PRODUCT:
                return Decompose()
            case ClassId.PRODUCT_CHAIN | ClassId.CUSTOM:
                return Decompose()
            case _:
                assert_never(cls)

    def fits(self, op: Op, g: TensorGraph) -> Fits | Refuse:
        """Every command has the same limits."""
        if op.cls is ClassId.ELEMENTWISE and op.__class__ not in ELEMENTWISE:
            return Refuse(f"it has no opcode for {op.mnemonic}")
        for type in (*op.types, *(operand.type for operand in op.operands)):
            if type.quant or type.dtype not in TYPES:
                return Refuse(f"its types are {', '.join(TYPES)}, not {type.quant or type.dtype}")
            if len(type.shape) > MOST_AXES:
                return Refuse(f"a command has at most {MOST_AXES} axes, not {len(type.shape)}")
        return Fits()

    def activation(self, consumer: Op, operand: int, g: TensorGraph) -> QuantFormat | None:
        return None

    def rules(self) -> Sequence[tuple[Position, ChipRule]]:
        return ()

    def numerics(self) -> Contract:
        return CONTRACT

    def link(self) -> Link:
        return SimulatorLink(self.knobs)

    def rates(self) -> Rates:
        """Those of the clock in c/sequencer.c, and round figures for the socket."""
        return Rates(
            memory_bytes=64 * HERTZ, float_ops=2 * 16 * HERTZ, launches=HERTZ / 200, transfer_bytes=2e9, transfers=2e4
        )
