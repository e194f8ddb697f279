"""The lane's answers that depend on its running on a GPU: from the profile, and from its kernels' own limits."""

from typing import TYPE_CHECKING, assert_never

from numerics.contract import Approximation, Arithmetic
from registry.ir.classes import ClassId
from registry.ir.site import Launch
from registry.ops import Custom, Op
from registry.ops.composite import Attending
from shims.chips.lane import limits
from shims.chips.lane.cuda import lower_attention, lower_latent
from shims.chips.lane.cuda.kernels.decode import WIDEST_VALUE, Bundle
from shims.chips.lane.cuda.knobs import CudaKnobs
from shims.chips.lane.cuda.launches import LARGEST
from shims.chips.lane.cuda.link import CUSTOM_KERNELS, CudaLink
from shims.chips.lane.cuda.profiles import DETECT, PROFILES, detected
from shims.chips.lane.forms import GEMV_ROWS, GemvForm, Latent, latent_of
from shims.protocol import Link

if TYPE_CHECKING:
    from shims.chips.lane.shim import LaneShim

ROWS_A_WARP = 4
RESIDENT_WARPS = 16
"""On each multiprocessor, to hide the latency of memory."""

ULP = 2.0**-23
LIBDEVICE = {"exp": 2, "log": 1, "tanh": 2, "erf": 2, "sin": 2, "cos": 2}
"""Units in the last place from the correctly rounded result, by NVIDIA's programming guide."""
ARITHMETIC = Arithmetic.model_validate(
    {
        "functions": {
            name: Approximation(relative=(units + 0.5) * ULP, absolute=units * 2.0**-149)
            for name, units in {**LIBDEVICE, "sigmoid": 2 * LIBDEVICE["exp"]}.items()
        }
    }
)


class CudaAnswers:
    arithmetic = ARITHMETIC

    def __init__(self, knobs: CudaKnobs, four_rows: bool) -> None:
        self.knobs, self.four_rows = knobs, four_rows
        self.profile = detected() if knobs.chip == DETECT else PROFILES[knobs.chip]

    def name(self) -> str:
        return f"cuda-lane:{self.profile.name}"

    def limit(self, op: Op) -> str | None:
        """Why the kernels cannot run an op that is within the limits of both lanes, if they cannot."""
        cls = op.cls
        match cls:
            case (
                ClassId.ELEMENTWISE | ClassId.REDUCE | ClassId.PRODUCT | ClassId.MOVE | ClassId.GATHER
                | ClassId.SCATTER | ClassId.QUANTIZE | ClassId.ACTIVATION | ClassId.SOFTMAX | ClassId.RMS_NORM
                | ClassId.LAYER_NORM | ClassId.ROTATION | ClassId.TOP_K | ClassId.EXPERT_PRODUCT | ClassId.ADD_NORM
                | ClassId.NORM_QUANT | ClassId.PRODUCT_EPILOGUE | ClassId.MERGED_PRODUCT | ClassId.GATED_PRODUCT
                | ClassId.GATED_QUANT | ClassId.ROTATE_WRITE | ClassId.ELEMENTWISE_CHAIN | ClassId.EXPANDED_ATTENTION
            ):  # fmt: skip
                why = None
            case ClassId.ATTENTION | ClassId.DECODE_ATTENTION | ClassId.ATTENTION_QUANT:
                assert isinstance(op, Attending)
                why = self._by_row(lower_attention.bundle_of(op))
            case ClassId.PREFILL_ATTENTION:
                assert isinstance(op, Attending)
                why = self._staging(lower_attention.tiled_bytes(lower_attention.rounded_of(op, words=2)))
            case ClassId.LATENT_ATTENTION:
                why = self._by_row(lower_latent.bundle_of(latent_of(op)))
            case ClassId.CUSTOM:
                assert isinstance(op, Custom)
                why = op.refusal(*CUSTOM_KERNELS)
            case (
                ClassId.CAUSAL_CONV | ClassId.GATED_DELTA | ClassId.CONVOLUTION | ClassId.POOLING
                | ClassId.MASKED_ATTENTION | ClassId.INTEGER_PRODUCT | ClassId.PRODUCT_CHAIN
            ):  # fmt: skip
                why = "it has no CUDA kernel"
            case _:
                assert_never(cls)
        return why or _indexable(op)

    def link(self, lane: "LaneShim[CudaKnobs]") -> Link:
        return CudaLink(lane, self.profile)

    def per_warp(self, p: GemvForm) -> int:
        """Four rows share each load of x, where that still leaves warps enough for every multiprocessor."""
        wide = p.n >= ROWS_A_WARP * RESIDENT_WARPS * self.profile.multiprocessors
        return ROWS_A_WARP if self.four_rows and wide and p.format.quantized and p.rows <= GEMV_ROWS else 1

    def latent_launches(self, l: Latent) -> tuple[Launch, Launch, Launch] | None:  # noqa: E741
        return None if self.latent_limit(l) else lower_latent.outline(l)

    def latent_limit(self, l: Latent) -> str | None:  # noqa: E741
        if (width := max(l.plain + l.rotated, l.value)) > limits.WIDEST_TILED_HEAD:
            return f"head width {width} is more than {limits.WIDEST_TILED_HEAD}"
        return self._staging(max(launch.shared for launch in lower_latent.outline(l)))

    def _by_row(self, bundle: Bundle) -> str | None:
        if bundle.value_room > WIDEST_VALUE:
            return f"a block's registers hold values up to {WIDEST_VALUE} wide"
        return self._staging(4 * sum(bundle.staged))

    def _staging(self, nbytes: int) -> str | None:
        most = self.profile.shared_bytes
        return f"it needs {nbytes:,} bytes of shared memory, and a block has {most:,}" if nbytes > most else None


def _indexable(op: Op) -> str | None:
    """Packed weights are addressed by row, and so may be larger."""
    packed = CudaLink.packed_operands(op)
    plain = [x.type for number, x in enumerate(op.operands) if number not in packed]
    size = max(type.size for type in (*op.types, *plain))
    return f"{size:,} elements are more than the {LARGEST:,} that its kernels can count" if size > LARGEST else None
