"""The kernel that structured.yaml names. Its outputs have been allocated, and it knows nothing of chip-shims."""

import numpy as np


def kernel(x, least, most):
    np.minimum.reduce(x, axis=-1, out=least)
    np.maximum.reduce(x, axis=-1, out=most)


def meaning(x):
    return x.min(-1), x.max(-1)
