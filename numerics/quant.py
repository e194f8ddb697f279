"""The quantization formats in which a chip may read a tensor: a cast, or scaled integer codes."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from numerics.dtypes import Array, DType
from numerics.settings import Choice, Settings, choice


class QuantFormat(Settings):
    """Either `cast` to a narrow float, or integer codes that share an f32 scale.

    `scale_by` says which values share one: the whole tensor, a channel (all that have the same index
    on `axis`), a row (the last axis), or each `block` values of a row. Without a zero point the scale
    is max|x| / (2**(bits-1) - 1). With one, the codes span the values and zero. Each further word
    holds the remainder at 1 / 2**(bits-1) of the step before.
    """

    cast: Choice[DType | None] = choice(None)
    scale_by: Literal["tensor", "channel", "row", "block"] | None = None
    bits: int = Field(default=8, ge=2, le=16)
    words: int = Field(default=1, ge=1, le=3)
    block: int = Field(default=32, ge=1)
    axis: int = 0
    zero_point: bool = False
    static: bool = False
    """The scale is fixed before the run: by a calibration, by the file's own quantize ops, or by a weight's values."""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.cast is None) == (self.scale_by is None):
            raise ValueError("give either cast or scale_by")
        if self.cast is not None and not self.cast.is_float:
            raise ValueError(f"cast takes a float type, not {self.cast}")
        if self.static and (self.scale_by is None or self.words > 1):
            raise ValueError("a static format is one word of integer codes: give scale_by")
        return self

    def __str__(self) -> str:
        if self.cast is not None:
            return str(self.cast)
        words = f"x{self.words}" if self.words > 1 else ""
        group = self.block if self.scale_by == "block" else self.scale_by
        return f"{'u' if self.zero_point else 'i'}{self.bits}{words}/{'static-' * self.static}{group}"

    @property
    def top(self) -> int:
        """The largest code of the first word."""
        return (1 << self.bits) - 1 if self.zero_point else (1 << self.bits - 1) - 1

    @property
    def refinement(self) -> int:
        """How many steps of the last word make one step of the first."""
        return 1 << (self.bits - 1) * (self.words - 1)

    def scales(self, x: Array) -> Array:
        """Each value's scale, the step of the first word, in an array that broadcasts to `x`."""
        spread = self._largest(x) + self._largest(-x) if self.zero_point else self._largest(np.abs(x))
        return DType.F32.round(spread / self.top)

    def round(self, x: Array) -> Array:
        """What is read back after storing `x`, as float64. One NaN or infinity makes its whole group NaN."""
        if self.cast is not None:
            return self.cast.round(x)
        x = np.asarray(x, np.float64)
        with np.errstate(all="ignore"):
            scale = self.scales(x)
            divisor = np.where(scale == 0, 1, scale)
            low = -np.rint(self._largest(-x) / divisor) if self.zero_point else -self.top
            high = low + self.top if self.zero_point else self.top
            codes = np.rint(np.clip(x / divisor, low, high) * self.refinement)
            return np.asarray(codes * (scale / self.refinement))

    def _largest(self, x: Array) -> Array:
        """The largest value in each group, at least zero."""
        if self.scale_by == "tensor" or x.ndim == 0 or x.size == 0:
            return np.asarray(x.max(initial=0))
        if self.scale_by == "block":
            width = x.shape[-1]
            block = min(self.block, width)
            largest = np.maximum(np.maximum.reduceat(x, np.arange(0, width, block), axis=-1), 0)
            return np.repeat(largest, block, axis=-1)[..., :width]
        others = tuple(axis for axis in range(x.ndim) if axis != self.axis % x.ndim)
        return np.asarray(x.max(axis=-1 if self.scale_by == "row" else others, keepdims=True, initial=0))


ONE_WORD = QuantFormat(scale_by="block")
TWO_WORDS = QuantFormat(scale_by="block", words=2)
