"""The lane's answers."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, Generic, Self, assert_never, cast

from numerics.contract import Approximation, Arithmetic, AttentionNumerics, Contract
from numerics.dtypes import DType
from numerics.errors import ShimsError
from numerics.quant import ONE_WORD, TWO_WORDS, QuantFormat
from registry.ir.classes import ClassId
from registry.ir.graph import TensorGraph
from registry.ir.site import Launch
from registry.ops import AttentionQuant, DecodeAttention, ExpandedAttention, LatentAttention, Op, Quantize, Reshape
from registry.rewrites.fusion import SHARED
from registry.rewrites.rule import Rewrite, rule
from shims.chips.lane import limits
from shims.chips.lane.cpu.answers import CpuAnswers
from shims.chips.lane.cuda.knobs import CudaKnobs
from shims.chips.lane.forms import GEMV_ROWS, GemvForm, Latent, form_of, latent_of
from shims.chips.lane.knobs import Knobs, LaneKnobs, Q8MatKind
from shims.planner.chip import as_names, check_held
from shims.protocol import After, Before, ChipRule, Decompose, Fits, Link, Native, Position, Refuse, Support

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from shims.chips.lane.cuda.answers import CudaAnswers

    K = TypeVar("K", bound=Knobs | CudaKnobs, default=Knobs)
else:
    from typing import TypeVar

    K = TypeVar("K", bound=Knobs | CudaKnobs)

ROWS_A_WARP = "rows_a_warp"
"""Held, it keeps a GPU's `per_warp` at one. It rewrites nothing, so it is a choice and not a rule."""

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


class LaneShim(Generic[K]):
    """Numba kernels for this machine's CPU, or with `CudaKnobs` for a GPU.

    With `batch`, each row is its own sequence. Rules that are `held`, here or in the knobs, do not fire.
    """

    def __init__(self, knobs: K | None = None, batch: bool = False, held: Iterable[str] = ()) -> None:
        if not isinstance(knobs, Knobs | CudaKnobs | None):
            raise ShimsError(f"LaneShim takes Knobs(...) or CudaKnobs(...), not {type(knobs).__name__}")
        if batch not in (False, True):
            raise ShimsError(f"batch is True or False, not {batch!r}; the rules to hold go in held=")
        chosen: Knobs | CudaKnobs = knobs or Knobs()
        self.knobs: K = cast(K, chosen)
        self.batch: bool = batch
        names = [*as_names(held), *chosen.held]
        self._answers: CpuAnswers | CudaAnswers
        if isinstance(chosen, CudaKnobs):
            from shims.chips.lane.cuda import answers  # with its kernels

            self._answers = answers.CudaAnswers(chosen, four_rows=ROWS_A_WARP not in names)
            names = [name for name in names if name != ROWS_A_WARP]
        else:
            self._answers = CpuAnswers(chosen, batch)
        self.held = check_held(names, [*SHARED, *(own for _, own in self.rules())])

    def name(self) -> str:
        return f"{self._answers.name()}:{self.knobs.activations.label}"

    def choices(self) -> Sequence[str]:
        return [ROWS_A_WARP] if isinstance(self.knobs, CudaKnobs) else []

    def holding(self, choices: Sequence[str]) -> Self:
        lane = copy(self)
        lane._answers = LaneShim(self.knobs, self.batch, choices)._answers
        return lane

    def supports(self, cls: ClassId) -> Support:
        match cls:
            case (
                ClassId.ELEMENTWISE | ClassId.REDUCE | ClassId.PRODUCT | ClassId.MOVE | ClassId.GATHER
                | ClassId.SCATTER | ClassId.QUANTIZE | ClassId.ACTIVATION | ClassId.SOFTMAX | ClassId.RMS_NORM
                | ClassId.LAYER_NORM | ClassId.ROTATION | ClassId.ATTENTION
                | ClassId.ADD_NORM | ClassId.PRODUCT_EPILOGUE | ClassId.MERGED_PRODUCT | ClassId.GATED_PRODUCT
                | ClassId.ROTATE_WRITE | ClassId.DECODE_ATTENTION | ClassId.ELEMENTWISE_CHAIN
                | ClassId.TOP_K | ClassId.EXPERT_PRODUCT | ClassId.LATENT_ATTENTION | ClassId.CUSTOM
            ):  # fmt: skip
                return Native()
            case (
                ClassId.CAUSAL_CONV | ClassId.GATED_DELTA | ClassId.CONVOLUTION | ClassId.POOLING
                | ClassId.MASKED_ATTENTION | ClassId.INTEGER_PRODUCT | ClassId.PRODUCT_CHAIN
            ):  # fmt: skip
                return Native() if isinstance(self._answers, CpuAnswers) else Decompose()
            case ClassId.PREFILL_ATTENTION | ClassId.EXPANDED_ATTENTION:
                return Refuse("the rows of a batch share no keys") if self.batch else Native()
            case ClassId.NORM_QUANT | ClassId.GATED_QUANT | ClassId.ATTENTION_QUANT:
                return Native() if self.knobs.fuse_quant else Refuse("fuse_quant is off")
            case _:
                assert_never(cls)

    def fits(self, op: Op, g: TensorGraph) -> Fits | Refuse:
        """The limits that hold on a CPU and on a GPU alike, and then the target's own."""
        cls = op.cls
        match cls:
            case (
                ClassId.ELEMENTWISE | ClassId.REDUCE | ClassId.PRODUCT | ClassId.MOVE | ClassId.GATHER
                | ClassId.SCATTER | ClassId.ACTIVATION | ClassId.RMS_NORM | ClassId.LAYER_NORM | ClassId.ROTATION
                | ClassId.ATTENTION | ClassId.TOP_K | ClassId.ADD_NORM | ClassId.ROTATE_WRITE
                | ClassId.CAUSAL_CONV | ClassId.GATED_DELTA | ClassId.CONVOLUTION | ClassId.ELEMENTWISE_CHAIN
                | ClassId.POOLING | ClassId.MASKED_ATTENTION | ClassId.INTEGER_PRODUCT | ClassId.PRODUCT_CHAIN
                | ClassId.CUSTOM
            ):  # fmt: skip
                why = None
            case ClassId.SOFTMAX:
                why = limits.last_axis(op)
            case ClassId.QUANTIZE | ClassId.NORM_QUANT:
                why = limits.whole_blocks(op)
            case (
                ClassId.PRODUCT_EPILOGUE | ClassId.MERGED_PRODUCT | ClassId.GATED_PRODUCT | ClassId.GATED_QUANT
                | ClassId.EXPERT_PRODUCT
            ):  # fmt: skip
                why = limits.packed_weights(op) or limits.whole_blocks(op)
            case ClassId.DECODE_ATTENTION | ClassId.ATTENTION_QUANT:
                why = (None if self.batch else limits.few_rows(op)) or limits.whole_blocks(op)
            case ClassId.PREFILL_ATTENTION:
                why = limits.tiled(op)
            case ClassId.LATENT_ATTENTION:
                why = limits.latent_heads(op)
            case ClassId.EXPANDED_ATTENTION:
                why = limits.latent_heads(op) or limits.tiled(op)
            case _:
                assert_never(cls)
        why = limits.dtypes(op) or why or self._answers.limit(op) or self._stays_absorbed(op)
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
            default=ARITHMETIC if isinstance(self._answers, CpuAnswers) else self._answers.arithmetic,
        )

    def link(self) -> Link:
        return self._answers.link(cast(Any, self))

    def per_warp(self, p: GemvForm) -> int:
        """Output rows that one group of lanes takes: 1, 2 or 4 on a GPU; on a CPU, the 8, 16 or 32 packed together."""
        return self._answers.per_warp(p)

    def on_tensor_cores(self, p: GemvForm) -> bool:
        """Whether the product takes the int8 tile kernel."""
        quantized = p.format.quantized and self.knobs.activations is not Q8MatKind.DEQUANT
        return quantized and p.rows > GEMV_ROWS and not self.batch

    def latent_launches(self, l: Latent) -> tuple[Launch, Launch, Launch] | None:  # noqa: E741
        """Latent attention expanded: every head's keys, their values, then attention in tiles.

        `None` when fast memory cannot hold one head: a core's L2 cache, or a block's shared memory.
        """
        return self._answers.latent_launches(l)

    def _stays_absorbed(self, op: Op) -> str | None:
        if not isinstance(op, ExpandedAttention):
            return None
        if self.knobs.activations is Q8MatKind.DEQUANT:
            return "activations are not quantized"
        if self.latent_launches(form := latent_of(op)) is not None:
            return None
        if isinstance(self._answers, CpuAnswers):
            return f"latent_launches() answered None: one head takes {form.head_bytes:,} bytes of a core's L2 cache"
        return ": ".join(filter(None, ("latent_launches() answered None", self._answers.latent_limit(form))))

    @staticmethod
    def attention(activations: Q8MatKind | str) -> AttentionNumerics | None:
        """How attention reads its operands in a chunk wider than the GEMV's rows."""
        kind = LaneKnobs(activations=activations).activations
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
