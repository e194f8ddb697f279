"""A matrix product that rounds after every term. It is compiled: NumPy would take minutes over a model."""

import numba
import numpy as np

from numerics.dtypes import Array

_EXPONENT = np.uint64(0x7FF << 52)
_SHIFT = 1.5 * 2.0**52
"""Adding and then subtracting this many steps rounds a float64 to whole steps, ties to even."""


def _accumulate(
    left: Array, right: Array, out: Array, eps: float, normal: float, flush: float, limits: Array, toward_zero: bool
) -> None:
    """out[p, q] += left[p, k] @ right[k, q]. `limits` holds the largest finite value and what lies beyond it."""
    largest, beyond = limits[0], limits[1]
    for p in range(left.shape[0]):
        sums = out[p]
        for k in range(left.shape[1]):
            factor, row = left[p, k], right[k]
            for q in range(len(row)):
                x = np.float64(sums[q] + factor * row[q])
                size = np.float64(abs(x))
                step = max(np.uint64(size.view(np.uint64) & _EXPONENT).view(np.float64), normal) * eps
                near = size + step * _SHIFT - step * _SHIFT
                near -= step if toward_zero and near > size else 0.0
                kept = (0.0 if near < flush else near) if near <= largest else beyond
                sums[q] = np.copysign(kept, x) if size < np.inf else x


accumulate = numba.njit(nogil=True)(_accumulate)
