"""How tiled attention reads its operands, at each setting of the knob `activations`."""

from collections.abc import Mapping

import numpy as np

from numerics import AttentionNumerics, DType, QuantFormat, ShimsError
from shims.chips.lane.backend import Lane
from shims.chips.lane.knobs import LaneKnobs, Q8MatKind

LOWEST = float(np.finfo(np.float32).min)
"""The largest score before there is any. Unlike -inf, it can be taken from a score of -inf."""
THREE_WORDS = 127 * 128 * 128
"""The largest code of a softmax weight."""

_TWO, _THREE = (QuantFormat(scale_by="row", words=words) for words in (2, 3))
_HALF = QuantFormat(cast=DType.F16)
ATTENTION_NUMERICS: Mapping[Q8MatKind, AttentionNumerics | None] = {
    Q8MatKind.TWO_PASS_INT8: AttentionNumerics(queries=_TWO, keys_values=_TWO, weights=_THREE),
    Q8MatKind.INT8_ACT: AttentionNumerics(queries=_HALF, keys_values=_HALF, weights=_HALF),
    Q8MatKind.DEQUANT: None,
}


def attention_kind(lane: Lane[LaneKnobs]) -> Q8MatKind:
    """The setting whose kernels round as the lane's `attention` says."""
    answered = lane.attention(lane.knobs.activations)
    for kind, numerics in ATTENTION_NUMERICS.items():
        if numerics == answered:
            return kind
    raise ShimsError(f"no kernel reads attention's operands as {answered}")
