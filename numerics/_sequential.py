"""A matrix product that rounds after every term. It is compiled: NumPy would take many minutes over a model."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import float64

from numerics._jit import entry, read
from numerics.dtypes import Array
from numerics.rounding import Rounding

_EXPONENT = np.uint64(0x7FF << 52)
_SHIFT = 1.5 * 2.0**52
"""Adding and then subtracting this many steps rounds a float64 to whole steps, ties to even."""
_TOGETHER = 8
"""Rows of sums that stay in the fastest cache while one row of the right factor serves them all."""


@cache
def accumulating(to: Rounding) -> Callable[[Array, Array, Array], None]:
    """out += left @ right, with the way of rounding compiled in."""
    normal, largest, eps = to.dtype.smallest_normal, to.dtype.largest, 2 * to.dtype.unit_roundoff
    toward_zero, flushes, clamps = to.toward_zero, to.flush_to_zero, to.clamps
    infinity = float(to.dtype.round(np.array(np.inf)))

    @entry(read(float64, 2), read(float64, 2), float64[:, ::1], cache=False)
    def accumulate(left: Array, right: Array, out: Array) -> None:
        for first in range(0, len(left), _TOGETHER):
            for k in range(len(right)):
                for p in range(first, min(first + _TOGETHER, len(left))):
                    factor = left[p, k]
                    for q in range(right.shape[1]):
                        x = out[p, q] + factor * right[k, q]
                        power = float(np.uint64(np.float64(x).view(np.uint64) & _EXPONENT).view(np.float64))
                        power = power if power > normal else normal
                        near = x + power * (eps * _SHIFT) - power * (eps * _SHIFT)
                        if toward_zero and abs(near) > abs(x):
                            near -= np.copysign(power * eps, x)
                        if flushes and abs(near) < normal:
                            near = 0.0
                        beyond = np.copysign(largest, x) if clamps and abs(x) < np.inf else x * infinity
                        out[p, q] = near if abs(near) <= largest else beyond

    return accumulate
