"""The lane's answers."""

from collections.abc import Iterable, Sequence
from typing import assert_never

from numerics.contract import Approximation, Arithmetic, AttentionNumerics, Contract
from numerics.dtypes import DType
from numerics.errors import ShimsError
from numerics.quant import ONE_WORD, TWO_WORDS, QuantFormat
from registry.classes import ClassId
from registry.graph import TensorGraph
from registry.ops import AttentionQuant, DecodeAttention, ExpandedAttention, LatentAttention, Op, Quantize, Reshape
from registry.rules import SHARED
from registry.rules.rule import Rewrite, rule
from shims.chips.lane.cpu.answers import CpuAnswers
from shims.chips.lane.forms import GEMV_ROWS, GemvForm, Latent, form_of, latent_of
from shims.chips.lane.knobs import Knobs, Q8MatKind
from shims.planner.chip import as_names, check_held
from shims.protocol import After, Before, ChipRule, Fits, Launch, Link, Native, Position, Refuse, Support

ULP = 2.0**-23
ARITHMETIC = Arithmetic(
    functions={
        "exp": Approximation(relative=1.5 * ULP),
        "log": Approximation(relative=2.5 * ULP),
        "sigmoid": Approximation(relative=3 * ULP),
        "tanh": Approximation(relative=4 * ULP),
        "erf": Approximation(relative=5 * ULP),
        "sin": Approximation(relative=2.0**-34, absolute=2.0**-46),
        "cos": Approximation(relative=2.0**-34, absolute=2.0**-46),
    }
)


@rule(ClassId.ATTENTION_QUANT)
def attention_quant(op: Op, g: TensorGraph) -> Rewrite:
    """quantize(heads side by side(decode_attention(...))), while its splits are merged"""
    match op:
        case Quantize(Reshape(DecodeAttention(queries, keys, values, start, stop, scale, cap)), format):
            fused = AttentionQuant(queries, keys, values, start, stop, scale, cap, format)
            return fused if fused.type == op.type else None
    return None


@rule(ClassId.EXPANDED_ATTENTION)
def latent_expanded(op: Op, g: TensorGraph) -> Rewrite:
    """attention(queries, linear(latents, key_weight), linear(latents, value_weight))"""
    match op:
        case LatentAttention(queries, latents, key_weight, value_weight, start, stop, scale):
            return ExpandedAttention(queries, latents, key_weight, value_weight, start, stop, scale)
    return None


class LaneShim:
    """Tuned numba kernels for every class. With `batch`, each row is its own sequence. `held` rules do not fire."""

    def __init__(self, knobs: Knobs | None = None, batch: bool = False, held: Iterable[str] = ()) -> None:
        if not isinstance(knobs, Knobs | None):
            raise ShimsError(f"LaneShim takes Knobs(...), not {type(knobs).__name__}")
        if batch not in (False, True):
            raise ShimsError(f"batch is True or False, not {batch!r}; the rules to hold go in held=")
        self.knobs = knobs or Knobs()
        self.batch = batch
        self._answers = CpuAnswers(self.knobs, batch)
        self.held = check_held(as_names(held), [*SHARED, *(own for _, own in self.rules())])

    def name(self) -> str:
        return f"{self._answers.name()}:{self.knobs.activations.label}"

    def supports(self, cls: ClassId) -> Support:
        match cls:
            case (
                ClassId.ELEMENTWISE | ClassId.REDUCE | ClassId.PRODUCT | ClassId.MOVE | ClassId.GATHER
                | ClassId.SCATTER | ClassId.QUANTIZE | ClassId.ACTIVATION | ClassId.SOFTMAX | ClassId.RMS_NORM
                | ClassId.LAYER_NORM | ClassId.ROTATION | ClassId.ATTENTION
                | ClassId.CAUSAL_CONV | ClassId.GATED_DELTA
                | ClassId.ADD_NORM | ClassId.PRODUCT_EPILOGUE | ClassId.MERGED_PRODUCT | ClassId.GATED_PRODUCT
                | ClassId.ROTATE_WRITE | ClassId.DECODE_ATTENTION | ClassId.ELEMENTWISE_CHAIN
                | ClassId.TOP_K | ClassId.EXPERT_PRODUCT | ClassId.LATENT_ATTENTION | ClassId.PRODUCT_CHAIN
                | ClassId.CONVOLUTION | ClassId.POOLING | ClassId.MASKED_ATTENTION | ClassId.INTEGER_PRODUCT
                | ClassId.CUSTOM
            ):  # fmt: skip
                return Native()
            case ClassId.PREFILL_ATTENTION | ClassId.EXPANDED_ATTENTION:
                return Refuse("the rows of a batch share no keys") if self.batch else Native()
            case ClassId.NORM_QUANT | ClassId.GATED_QUANT | ClassId.ATTENTION_QUANT:
                return Native() if self.knobs.fuse_quant else Refuse("fuse_quant is off")
            case _:
                assert_never(cls)

    def fits(self, op: Op, g: TensorGraph) -> Fits | Refuse:
        why = self._answers.limit(op) or (self._stays_absorbed(op) if isinstance(op, ExpandedAttention) else None)
        return Refuse(why) if why else Fits()

    def activation(self, consumer: Op, operand: int, g: TensorGraph) -> QuantFormat | None:
        cls = consumer.cls
        match cls:
            case (
                ClassId.PRODUCT | ClassId.PRODUCT_EPILOGUE | ClassId.MERGED_PRODUCT | ClassId.GATED_PRODUCT
                | ClassId.GATED_QUANT | ClassId.EXPERT_PRODUCT
            ):  # fmt: skip
                form = form_of(consumer) if operand == 0 else None
                return _WORDS[self.knobs.activations] if form and form.format.quantized and form.k else None
            case (
                ClassId.ELEMENTWISE | ClassId.REDUCE | ClassId.MOVE | ClassId.GATHER | ClassId.SCATTER
                | ClassId.QUANTIZE | ClassId.ACTIVATION | ClassId.SOFTMAX | ClassId.RMS_NORM | ClassId.ROTATION
                | ClassId.LAYER_NORM | ClassId.ATTENTION | ClassId.ADD_NORM | ClassId.NORM_QUANT | ClassId.ROTATE_WRITE
                | ClassId.CAUSAL_CONV | ClassId.GATED_DELTA
                | ClassId.DECODE_ATTENTION | ClassId.PREFILL_ATTENTION | ClassId.ATTENTION_QUANT
                | ClassId.TOP_K | ClassId.ELEMENTWISE_CHAIN | ClassId.LATENT_ATTENTION | ClassId.EXPANDED_ATTENTION
                | ClassId.CONVOLUTION | ClassId.POOLING | ClassId.MASKED_ATTENTION | ClassId.INTEGER_PRODUCT
                | ClassId.PRODUCT_CHAIN | ClassId.CUSTOM
            ):  # fmt: skip
                return None
            case _:
                assert_never(cls)

    def rules(self) -> Sequence[tuple[Position, ChipRule]]:
        return [(Before(SHARED[0]), latent_expanded), (After("gated_quant"), attention_quant)]

    def numerics(self) -> Contract | None:
        return Contract(
            name=self.knobs.activations.label,
            cache=self.knobs.cache_precision,
            state=self.knobs.recurrent_state,
            attention=self.attention(self.knobs.activations),
            default=ARITHMETIC,
        )

    def link(self) -> Link:
        return self._answers.link(self)

    def per_warp(self, p: GemvForm) -> int:
        """Output rows that one group of lanes takes: on a CPU, the rows that are packed together. 8, 16 or 32."""
        return self._answers.per_warp(p)

    def on_tensor_cores(self, p: GemvForm) -> bool:
        """Whether the product takes the int8 tile kernel."""
        quantized = p.format.quantized and self.knobs.activations is not Q8MatKind.DEQUANT
        return quantized and p.rows > GEMV_ROWS and not self.batch

    def latent_launches(self, l: Latent) -> tuple[Launch, Launch, Launch] | None:  # noqa: E741
        """Latent attention expanded: every head's keys, their values, then attention in tiles.

        `None` when a core's L2 cache cannot hold one head.
        """
        return self._answers.latent_launches(l)

    def _stays_absorbed(self, op: Op) -> str | None:
        if self.knobs.activations is Q8MatKind.DEQUANT:
            return "activations are not quantized"
        if self.latent_launches(form := latent_of(op)) is None:
            return f"latent_launches() answered None: one head takes {form.head_bytes:,} bytes of a core's L2 cache"
        return None

    @staticmethod
    def attention(activations: Q8MatKind | str) -> AttentionNumerics | None:
        """How attention reads its operands in a chunk wider than the GEMV's rows."""
        kind = Knobs(activations=activations, threads=1).activations
        match kind:
            case Q8MatKind.TWO_PASS_INT8:
                two, three = (QuantFormat(scale_by="row", words=words) for words in (2, 3))
                return AttentionNumerics(queries=two, keys_values=two, weights=three)
            case Q8MatKind.INT8_ACT:
                half = QuantFormat(cast=DType.F16)
                return AttentionNumerics(queries=half, keys_values=half, weights=half)
            case Q8MatKind.DEQUANT:
                return None
            case _:
                assert_never(kind)


_WORDS = {Q8MatKind.TWO_PASS_INT8: TWO_WORDS, Q8MatKind.INT8_ACT: ONE_WORD, Q8MatKind.DEQUANT: None}
