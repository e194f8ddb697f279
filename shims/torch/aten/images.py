"""Resizing an image of bytes as eager mode does: in fixed point, an axis at a time, rounding to bytes after each."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from numerics import Array
from registry.idioms.resampling import ResizeMode, filtered

WEIGHT_BITS, MOST_SHIFT = 15, 22


def resized(
    x: Tensor, size: Sequence[int], align_corners: bool, scales: Sequence[float | None], mode: ResizeMode
) -> Tensor:
    for axis in 3, 2:
        have, length, scale = int(x.shape[axis]), int(size[axis - 2]), scales[axis - 2]
        if length != have:
            places = np.arange(length)
            if align_corners:
                x = _along(x, axis, places * ((have - 1) / max(length - 1, 1)), mode)
            else:
                x = _along(x, axis, (places + 0.5) * (1 / scale if scale else have / length) - 0.5, mode)
    return x.clone()


def _along(x: Tensor, axis: int, at: Array, mode: ResizeMode) -> Tensor:
    sources, weights = _taps(at, int(x.shape[axis]), mode)
    shift = next((n for n in range(MOST_SHIFT) if int(weights.max() * 2 ** (n + 1) + 0.5) >> WEIGHT_BITS), MOST_SHIFT)
    codes = np.trunc(weights * 2**shift + np.copysign(0.5, weights)).astype(np.int32)
    neighbours = x.movedim(axis, -1).int()[..., torch.tensor(sources.tolist(), device=x.device)]
    sums = (neighbours * torch.tensor(codes.tolist(), dtype=torch.int32, device=x.device)).sum(-2, dtype=torch.int32)
    rounded = torch.div((sums + (1 << shift - 1)).clamp(min=0), 1 << shift, rounding_mode="trunc")
    return rounded.clamp(max=255).to(torch.uint8).movedim(-1, axis)


def _taps(at: Array, have: int, mode: ResizeMode) -> tuple[Array, Array]:
    """A row for each neighbour. Those beyond an edge give their weight to it, before weights are rounded."""
    at, reach = (np.maximum(at, 0), 1) if mode == "linear" else (at, 2)
    below = np.minimum(np.floor(at), have - 1)
    steps = np.arange(1 - reach, reach + 1)[:, None]
    sources = (below + steps).clip(0, have - 1).astype(np.int64)
    weights = np.zeros(sources.shape)
    each = filtered(np.abs(steps - np.minimum(at - below, 1)), mode, -0.75)
    np.add.at(weights, (sources - sources[0], np.arange(len(at))), each)
    return (sources[0] + steps + reach - 1).clip(0, have - 1), weights
