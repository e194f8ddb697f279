"""Importing this module defines its ops. chip-shims does so when it first meets their namespace."""

from typing import Any

import numpy as np
from shims import Array, CustomOp, Value, ops

NAMESPACE = "released_ops"


def parts(x: Value, cap: float) -> Value:
    """What the op means. A chip with no kernel for it runs these, and a kernel's error bound is derived from them."""
    return ops.Tanh(x / cap) * cap


soft_cap = CustomOp(f"{NAMESPACE}::soft_cap(Tensor x, float cap=30.0) -> Tensor", parts=parts)


@soft_cap.kernel("cpu", dtypes="f32")
def soft_cap_cpu(x: Array, cap: float, out: Array) -> None:
    np.multiply(np.tanh(x / cap, dtype=np.float64), cap, out=out)


@soft_cap.backward
def soft_cap_backward(x: Any, cap: float, grad: Any) -> Any:
    """On torch's tensors."""
    return grad * (1 - (x / cap).tanh() ** 2)
