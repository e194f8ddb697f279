"""Values as the codes and scales of one or two words, which each backend then lays out in its own way."""

import numpy as np

from numerics import Array, QuantFormat


def codes_and_scales(values: Array, format: QuantFormat) -> tuple[Array, Array]:
    """Whole codes [..., blocks, block] in the finest word's steps, and f32 scales. A scale is finite or NaN."""
    shape = *values.shape[:-1], values.shape[-1] // format.block, format.block
    blocks = np.asarray(values, np.float64).reshape(shape)
    with np.errstate(all="ignore"):
        scale = format.scales(blocks)[..., :1] if blocks.size else blocks[..., :1]
        codes = np.rint(np.nan_to_num(format.round(blocks) / scale) * format.refinement)
        return codes, np.where(np.isfinite(scale), scale, np.nan)[..., 0].astype(np.float32)
