"""Scaled floats as stored rows of weights: MXFP4, NVFP4 and FP8, in blocks of 32.

A block of MXFP4 is an e8m0 scale and 16 bytes of codes, the first half of the block in their low nibbles. One of NVFP4
has two e4m3 scales instead, and its row begins with the f32 scale of the tensor, so that every row can be read alone.
A block of FP8 is an f32 scale and 32 e4m3 codes.
"""

from functools import cache

import numpy as np

from numerics.dtypes import Array, Bytes, DType
from numerics.quant import MXFP4, NVFP4, QuantFormat
from numerics.scaled import ScaledFloats

BLOCK = 32
E2M1_LEVELS = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
"""The 4-bit floats, doubled so that they are whole."""
FP8_BY_ROW = QuantFormat(element="e4m3", scale_by="row")

_E2M1_CODES = np.array([E2M1_LEVELS.index(n) if n in E2M1_LEVELS else 0 for n in range(-12, 13)], np.uint8)


@cache
def byte_values(dtype: DType) -> Array:
    """What each code of a one-byte float type stands for, in f32."""
    return np.arange(256, dtype=np.uint8).view(dtype.numpy).astype(np.float32)


def finite_peak(values: Array) -> float:
    sizes = np.abs(values)
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def mxfp4_rows(rows: Array) -> Bytes:
    """GGUF's MXFP4 has no NaN, so a block that is not finite gets the largest scale and codes, which overflow."""
    elements, scales, _ = MXFP4.split(rows)
    exponents = np.ascontiguousarray(scales[:, ::BLOCK]).view(np.uint32) >> 23 & 0xFF
    return _blocks(exponents.astype(np.uint8), _nibbles(_e2m1_codes(elements)))


def nvfp4_rows(rows: Array, peak: float) -> Bytes:
    """`peak` is the largest finite magnitude in the whole tensor."""
    floats, runs = ScaledFloats(DType.E2M1, DType.E4M3), rows.reshape(-1, NVFP4.block)
    tensor_scale = floats.tensor_scale(np.array(peak))
    scales = floats.scales(NVFP4.largest(np.abs(runs))[:, :1], tensor_scale)
    codes = _e2m1_codes(floats.elements(runs, scales, tensor_scale)).reshape(rows.shape)
    return nvfp4_stored(np.full(len(rows), tensor_scale), scales.astype(DType.E4M3.numpy).view(np.uint8), codes)


def nvfp4_stored(row_scales: Array, scales: Bytes, codes: Bytes) -> Bytes:
    """From a scale for each row, e4m3 scales and codes [rows, values], one to a byte."""
    leading = np.asarray(row_scales, np.float32).reshape(-1, 1).view(np.uint8)
    return np.hstack([leading, _blocks(scales, _nibbles(codes))])


def fp8_rows(rows: Array) -> Bytes:
    elements, scales, _ = FP8_BY_ROW.split(rows)
    return fp8_stored(scales, elements.astype(DType.E4M3.numpy).view(np.uint8))


def fp8_stored(scales: Array, codes: Bytes) -> Bytes:
    """From e4m3 codes [rows, values], and scales that broadcast to one for each block."""
    rows, blocks = len(codes), codes.shape[1] // BLOCK
    each = np.ascontiguousarray(np.broadcast_to(scales, (rows, blocks)), np.float32)
    return _blocks(each.view(np.uint8), codes.reshape(rows, blocks, BLOCK))


def _e2m1_codes(elements: Array) -> Bytes:
    doubled: Array = 2 * np.fmin(elements, DType.E2M1.largest)
    return np.asarray(_E2M1_CODES[(doubled + 12).astype(np.uint8)], np.uint8)


def _nibbles(codes: Bytes) -> Bytes:
    """[rows, values] as [rows, blocks, 16]."""
    halves = codes.reshape(len(codes), -1, 2, BLOCK // 2)
    return np.asarray(halves[:, :, 0] | halves[:, :, 1] << 4, np.uint8)


def _blocks(scales: Bytes, codes: Bytes) -> Bytes:
    """Rows in which each block's scales come before its codes."""
    return np.concatenate([scales.reshape(*codes.shape[:2], -1), codes], axis=2).reshape(len(codes), -1)
