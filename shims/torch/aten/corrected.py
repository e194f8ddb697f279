"""Our decompositions of the ops for which torch's own differ from eager mode."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from numerics.locks import fork_safe_lock
from registry.idioms.resampling import ResizeMode
from shims.torch.aten import images
from shims.torch.aten.table import aten

Kernels: TypeAlias = dict[DispatchKey, Callable[..., Any]]
Scales: TypeAlias = Sequence[float | None]
MEAN, SUM = 1, 2
"""Torch's codes for the reductions of a loss."""


def unless_whole(had: Sequence[int], size: Sequence[int], scales: Scales) -> tuple[float | None, ...]:
    """No scale for an axis whose length stays or doubles."""
    axes = zip(had, size, scales, strict=True)
    return tuple(None if scale is None or new in (old, 2 * old) else scale for old, new, scale in axes)


def nearest_scales(had: Sequence[int], size: Sequence[int], scales: Scales) -> tuple[float | None, ...]:
    """The scales that nearest upsampling heeds. The CPU has a kernel of its own for small images."""
    fractional = any(scale and scale % 1 for scale in scales)
    return unless_whole(had, size, scales) if fractional and len(size) == 2 and sum(size) <= 128 else tuple(scales)


def _nearest(x: Tensor, size: Sequence[int], scales_h: float | None = None, scales_w: float | None = None) -> Any:
    scales = nearest_scales(x.shape[2:], size, (scales_h, scales_w))
    return decomposition_table[aten.upsample_nearest2d.default](x, size, *scales)


def _size(x: Tensor, size: Sequence[int] | None, scales: Sequence[float] | None) -> Sequence[int]:
    if size is None and scales is not None:
        whole: Callable[[float], int] = torch.sym_int
        return [whole(length * scale) for length, scale in zip(x.shape[2:], scales, strict=True)]
    return size or ()


def _nearest_by_either(x: Tensor, size: Sequence[int] | None, scales: Sequence[float] | None) -> Any:
    return _nearest(x, _size(x, size, scales), *scales or ())


def _smooth_by_either(
    op: OpOverload,
    mode: ResizeMode,
    x: Tensor,
    size: Sequence[int] | None,
    corners: bool,
    scales: Sequence[float] | None,
) -> Any:
    if x.dtype is not torch.uint8:
        return decomposition_table[op](x, size, corners, scales)
    return images.resized(x, _size(x, size, scales), corners, scales or (None, None), mode)


def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's labels end at its first -1."""
    if x.dim() > 2 or x.shape != target.shape or x.shape[-1:] == (0,):
        raise ValueError(f"scores {list(x.shape)} and labels {list(target.shape)} must be the same rows of classes")
    scores, labels = (each.reshape(each.shape or (1,)) for each in (x, target))
    classes = scores.shape[-1]
    places = torch.arange(classes, device=x.device)
    counted = places < torch.where(labels == -1, places, classes).amin(-1, keepdim=True)
    is_label = ((labels[..., None] == places) & counted[..., None]).any(-2)
    margins = 1 - scores.gather(-1, torch.where(counted, labels, 0))[..., None] + scores[..., None, :]
    violated = counted[..., None] & ~is_label[..., None, :] & (margins > 0)
    losses = torch.where(violated, margins, 0).sum((-2, -1)) / classes
    loss = losses.mean() if reduction == MEAN else losses.sum() if reduction == SUM else losses
    return loss, is_label.to(x.dtype).reshape(target.shape)


def _multi_margin_loss(x: Tensor, target: Tensor, *args: object, **kwargs: object) -> Any:
    """A target without axes has a loss without axes."""
    loss = decomposition_table[aten.multi_margin_loss.default](x, target, *args, **kwargs)
    return loss if target.dim() else loss.reshape(())


def _grid_sample(x: Tensor, grid: Tensor, mode: int = 0, padding: int = 0, corners: bool = False) -> Any:
    """For a place outside the image, torch's reads the first pixel and multiplies it by 0. So that one goes apart."""
    sample = decomposition_table[aten.grid_sampler_2d.default]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    grid = grid.to(wide.dtype)
    first = (torch.arange(x.shape[2] * x.shape[3], device=x.device) == 0).view(x.shape[2:])
    share = sample(first.to(wide.dtype).expand(len(x), 1, -1, -1), grid, mode, padding, corners)
    others = sample(torch.where(first, 0, wide), grid, mode, padding, corners)
    return (others + torch.where(share == 0, 0, share * wide[:, :, :1, :1])).to(x.dtype)


def _nll_loss_backward(op: OpOverload, gradient: Tensor, x: Tensor, target: Tensor, *rest: object) -> Tensor:
    """Torch's multiplies the gradient by 0 for the other classes, which makes NaN of an infinite one."""
    axis = min(1, x.dim() - 1)
    classes = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.dim() - axis - 1))
    chosen = target.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]) == classes
    return torch.where(chosen, decomposition_table[op](gradient, x, target, *rest), 0)


def _linspace(op: OpOverload, start: Tensor | float, end: Tensor | float, steps: int, **options: Any) -> Any:
    """For integers, eager mode truncates the ends first."""
    if (dtype := options.get("dtype")) is not None and not dtype.is_floating_point:
        start, end = (each.long() if isinstance(each, Tensor) else int(each) for each in (start, end))
    return decomposition_table[op](start, end, steps, **options)


_NLL_GRADIENTS = aten.nll_loss_backward.default, aten.nll_loss2d_backward.default
_LINSPACES = aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor
_SMOOTH: dict[OpOverload, ResizeMode] = {aten.upsample_bilinear2d.vec: "linear", aten.upsample_bicubic2d.vec: "cubic"}
CORRECTED: dict[OpOverload, Callable[..., Any]] = {
    aten.upsample_nearest2d.default: _nearest,
    aten.upsample_nearest2d.vec: _nearest_by_either,
    **{op: partial(_smooth_by_either, op, mode) for op, mode in _SMOOTH.items()},
    aten.multilabel_margin_loss_forward.default: _multilabel_margin_loss,
    aten.multi_margin_loss.default: _multi_margin_loss,
    aten.grid_sampler_2d.default: _grid_sample,
    **{op: partial(_nll_loss_backward, op) for op in _NLL_GRADIENTS},
    **{op: partial(_linspace, op) for op in _LINSPACES},
}


class _Correction:
    """Torch's tracing takes some of these ops apart before a backend sees them. Within this, it does so our way.

    Torch's tables are the whole process's, so the first thread to enter changes them, and the last to leave undoes it.
    """

    def __init__(self) -> None:
        self._lock, self._entered = fork_safe_lock(), 0
        self._theirs: dict[OpOverload, Kernels] = {}

    def __enter__(self) -> None:
        with self._lock:
            self._entered += 1
            if self._entered == 1:
                for op, ours in CORRECTED.items():
                    self._theirs[op] = {key: each for key, each in op.py_kernels.items() if key != DispatchKey.Meta}
                    _install(op, dict.fromkeys(self._theirs[op], ours))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entered -= 1
            if not self._entered:
                for op, kernels in self._theirs.items():
                    _install(op, kernels)


def _install(op: OpOverload, kernels: Kernels) -> None:
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()


corrected = _Correction()
