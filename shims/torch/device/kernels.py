"""Which kernel the dispatcher finds for each op on the device."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad

from shims.torch.aten import TABLE
from shims.torch.device import entries, host, private, recurrent, schemas  # noqa: F401
from shims.torch.device.eager import Operator
from shims.torch.device.errors import Refused
from shims.torch.device.schemas import aten
from shims.torch.device.session import Session
from shims.torch.device.special import special

Kernel = Callable[..., Any]

WHOLE = aten.linear, aten.matmul, aten.layer_norm, aten.rms_norm, aten.scaled_dot_product_attention
"""Torch would take these apart before the device saw them. Where no gradient is wanted, they stay whole."""
ALIASING = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "copy", "as_strided_scatter"})
"""Ops in the table whose results depend on strides or share memory, though their schemas do not say so."""


def install(session: Session) -> object:
    """What it returns must be kept alive."""
    ops, rest = private.library("aten"), private.library("_")
    kernels: dict[OpOverload, Kernel] = {op: Operator(session, op).__call__ for op in _direct()}
    for op, kernel in (kernels | special(session)).items():
        ops.impl(op, kernel, private.KEY)
    for packet in WHOLE:
        for key in private.KEY, private.AUTOGRAD_KEY:
            ops.impl(packet.default, _whole(session, packet.default), key, with_keyset=True)
    for op, cell in recurrent.CELLS.items():
        for key in private.KEY, private.AUTOGRAD_KEY:
            ops.impl(op, cell, key)

    @cache
    def kernel_of(op: OpOverload) -> Kernel:
        return partial(host.draw, session, op) if schemas.takes(op, "generator") else Operator(session, op)

    rest.fallback(lambda op, *args, **kwargs: kernel_of(op)(*args, **kwargs), private.KEY)
    return [ops, rest]


def _direct() -> Iterator[OpOverload]:
    """The table's ops, which torch would otherwise reach in two calls: an allocation and an `out=` overload."""
    for op in TABLE:
        about_storage = op.is_view or op._opname in ALIASING or schemas.takes(op, "device", "memory_format")
        for each in (op, *schemas.in_place(op)) if op.namespace == "aten" and not about_storage else ():
            if private.is_dispatched(each) and not private.is_composite(each):
                yield each


def _whole(session: Session, op: OpOverload) -> Kernel:
    whole, in_parts = Operator(session, op, strict=True), private.composite(op)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if private.is_bare(keys) and not _differentiated(args):
            try:
                return whole(*args, **kwargs)
            except Refused:
                pass
        return in_parts(*args, **kwargs)

    return kernel


def _differentiated(args: Sequence[Any]) -> bool:
    backward = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)
    return backward or forward_ad._current_level >= 0
