"""The case generators of each class: one for each way to build its ops.

The generators are the same at every seed, so a chip that compiles a kernel for each compiles a bounded number.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import assert_never

from numerics import QuantFormat
from registry.ir import ClassId
from registry.ops import ExpandedAttention, LatentAttention
from shims.tools.conform.draw import CaseGenerator
from shims.tools.conform.generators import (
    attention,
    custom,
    elementwise,
    integer,
    matmul,
    mla,
    moe,
    movement,
    recurrent,
    rows,
    windows,
)


def generators_of(cls: ClassId, formats: Callable[[], Sequence[QuantFormat]]) -> Iterable[CaseGenerator]:
    """`formats` gives the quantization formats to be written."""
    match cls:
        case ClassId.ELEMENTWISE:
            return elementwise.singles()
        case ClassId.REDUCE:
            return rows.reductions()
        case ClassId.PRODUCT:
            return matmul.plain()
        case ClassId.MOVE:
            return movement.moves()
        case ClassId.GATHER:
            return movement.gathers()
        case ClassId.SCATTER:
            return movement.scatters()
        case ClassId.SCATTER_REDUCE:
            return movement.combining_scatters()
        case ClassId.QUANTIZE:
            return rows.quantizes(formats())
        case ClassId.ACTIVATION:
            return elementwise.activations()
        case ClassId.SOFTMAX:
            return rows.softmaxes()
        case ClassId.RMS_NORM:
            return rows.norms(residual=False)
        case ClassId.LAYER_NORM:
            return rows.layer_norms()
        case ClassId.ROTATION:
            return attention.rotations()
        case ClassId.ATTENTION | ClassId.DECODE_ATTENTION | ClassId.PREFILL_ATTENTION:
            return attention.attentions(cls)
        case ClassId.TOP_K:
            return moe.choices()
        case ClassId.EXPERT_PRODUCT:
            return moe.matmuls()
        case ClassId.CAUSAL_CONV:
            return recurrent.convolutions()
        case ClassId.GATED_DELTA:
            return recurrent.deltas()
        case ClassId.ADD_NORM:
            return rows.norms(residual=True)
        case ClassId.NORM_QUANT:
            return rows.quantized_norms(formats())
        case ClassId.PRODUCT_EPILOGUE:
            return matmul.with_epilogue()
        case ClassId.MERGED_PRODUCT:
            return matmul.merged()
        case ClassId.GATED_PRODUCT:
            return matmul.gated()
        case ClassId.GATED_QUANT:
            return matmul.gated_and_quantized(formats())
        case ClassId.ROTATE_WRITE:
            return attention.cache_writes()
        case ClassId.ATTENTION_QUANT:
            return attention.quantized_attentions(formats())
        case ClassId.ELEMENTWISE_CHAIN:
            return elementwise.chains()
        case ClassId.LATENT_ATTENTION:
            return mla.attentions(LatentAttention)
        case ClassId.EXPANDED_ATTENTION:
            return mla.attentions(ExpandedAttention)
        case ClassId.CONVOLUTION:
            return windows.convolutions()
        case ClassId.POOLING:
            return windows.pools()
        case ClassId.MASKED_ATTENTION:
            return attention.masked_attentions()
        case ClassId.INTEGER_PRODUCT:
            return matmul.of_integers()
        case ClassId.QUANTIZED_PRODUCT:
            return integer.products()
        case ClassId.FIXED_POINT:
            return integer.fixed_point()
        case ClassId.AFFINE:
            return elementwise.affine()
        case ClassId.FIXED_POINT_CHAIN:
            return integer.chains()
        case ClassId.PRODUCT_CHAIN:
            return matmul.chained()
        case ClassId.CUSTOM:
            return custom.customs([custom.PROBE])
        case _:
            assert_never(cls)
