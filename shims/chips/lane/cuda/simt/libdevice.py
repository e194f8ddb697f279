"""The functions of NVIDIA's libdevice that kernels call, each with its error and its simulation."""

import math
from collections.abc import Callable

import numpy as np

from numerics import Array
from numerics.contract import Function
from shims.chips.lane.cuda.simt.instructions import Instruction
from shims.chips.lane.cuda.simt.values import F32, Val, apply, value

ULPS: dict[Function, int] = {}
"""Units in the last place from the correctly rounded result, by NVIDIA's programming guide."""


def _function(name: Function, exact: Callable[[Array], Array], ulps: int) -> Callable[[Val], Val]:
    """It is simulated as correctly rounded."""
    ULPS[name] = ulps
    call = Instruction("libdevice", f"__nv_{name}f", lambda x: np.asarray(exact(np.asarray(x, np.float64)), np.float32))
    return lambda x: apply(call, F32, value(x, F32))


exp = _function("exp", np.exp, ulps=2)
log = _function("log", np.log, ulps=1)
tanh = _function("tanh", np.tanh, ulps=2)
erf = _function("erf", np.vectorize(math.erf, otypes=[np.float64]), ulps=2)
erfc = _function("erfc", np.vectorize(math.erfc, otypes=[np.float64]), ulps=4)
sin = _function("sin", np.sin, ulps=2)
cos = _function("cos", np.cos, ulps=2)
