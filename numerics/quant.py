"""The quantization formats in which a chip may read a tensor: a cast, scaled integer codes or scaled floats."""

from collections.abc import Mapping
from math import ceil, prod
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from numerics.dtypes import Array, DType
from numerics.floats import is_large
from numerics.scaled import Scaled, ScaledFloats
from numerics.settings import Choice, Settings, choice
from numerics.sparsity import pruned

SCALE_TYPES = (DType.F32, DType.E8M0, DType.E4M3)
LARGEST_SPARSE_GROUP = 64


class QuantFormat(Settings):
    """A `cast` to a narrow float, or values that share a scale: integer codes, or floats of the type `element`.

    `scale_by` says which values share one: the whole tensor, a channel (all that have the same index
    on `axis`), a row (the last axis), each `block` values of a row, or each tile of `block` rows by
    `block` values. Where `block` does not divide an axis, the last group is short, as if padded with zeros.

    For integer codes without a zero point the scale is max|x| / (2**(bits-1) - 1). With one, the codes span
    the values and zero. Each further word holds the remainder at 1 / 2**(bits-1) of the step before.

    Float elements are the nearest, and saturate. An f32 `scale` is max|x| over the largest element. An e8m0 one is
    2**(floor(log2 max|x|) - the element's greatest exponent), as in the OCP's MX formats. An e4m3 one lies under
    an f32 scale for the tensor, as in NVFP4.
    """

    cast: Choice[DType | None] = choice(None)
    scale_by: Literal["tensor", "channel", "row", "block", "tile"] | None = None
    bits: int = Field(default=8, ge=2, le=16)
    words: int = Field(default=1, ge=1, le=3)
    block: int = Field(default=32, ge=1)
    axis: int = 0
    zero_point: bool = False
    static: bool = False
    """The scale is fixed before the run: by a calibration, by the file's own quantize ops, or by a weight's values."""
    element: Choice[DType | None] = choice(None)
    scale: Choice[DType] = choice(DType.F32)
    sparsity: tuple[int, int] | None = None
    """`(2, 4)` first keeps the largest two of each four values in a row. It goes with any format, or alone."""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if self.element is not None and self.scale_by is None:
            raise ValueError("an element needs scale_by; a float type with no scale is a cast")
        if (self.cast is not None and self.scale_by is not None) or not (self.rounds or self.sparsity):
            raise ValueError("give either cast or scale_by")
        if self.cast is not None and not (self.cast.is_float and self.cast.floats.signed):
            raise ValueError(f"cast takes a float type with a sign, not {self.cast}")
        if self.static and (not self.integer or self.words > 1):
            raise ValueError("a static format is one word of integer codes: give scale_by")
        if self.static and (self.sparsity or self.scale_by == "tile"):
            raise ValueError("a static format has neither sparsity nor tiles")
        if self.sparsity and not 0 < self.sparsity[0] < self.sparsity[1] <= LARGEST_SPARSE_GROUP:
            raise ValueError(f"sparsity keeps some of each group of at most {LARGEST_SPARSE_GROUP}, as in (2, 4)")
        return self

    @model_validator(mode="after")
    def _elements_suit_their_scales(self) -> Self:
        if self.element is None:
            if self.scale is not DType.F32:
                raise ValueError(f"a scale in {self.scale} needs an element: integer codes have f32 scales")
        elif not (self.element.is_float and self.element.floats.signed and self.element.bits <= 8):
            raise ValueError(f"element takes a float type of at most 8 bits with a sign, not {self.element}")
        elif self.scale not in SCALE_TYPES:
            raise ValueError(f"scale is one of {', '.join(SCALE_TYPES)}, not {self.scale}")
        elif self.bits not in (8, self.element.bits) or self.words > 1 or self.zero_point:
            raise ValueError("bits, words and zero_point are for integer codes, and do not go with element")
        return self

    def __str__(self) -> str:
        if self.sparsity:
            return f"{f'{self.dense}+' if self.dense else ''}{self.sparsity[0]}:{self.sparsity[1]}"
        if self.cast is not None:
            return str(self.cast)
        sizes: dict[str | None, object] = {"block": self.block, "tile": f"{self.block}x{self.block}"}
        group = sizes.get(self.scale_by, self.scale_by)
        if self.element is not None:
            spelled = f"{self.element}/{group}{'' if self.scale is DType.F32 else f':{self.scale}'}"
            return next((name for name, format in NAMED_FORMATS.items() if format == self), spelled)
        words = f"x{self.words}" if self.words > 1 else ""
        unsigned = self.zero_point and not self.static
        return f"{'u' if unsigned else 'i'}{self.bits}{words}/{'static-' * self.static}{group}"

    @property
    def rounds(self) -> bool:
        """False for sparsity alone, whose values are plain floats."""
        return self.cast is not None or self.scale_by is not None

    @property
    def integer(self) -> bool:
        """Whether the values are integer codes."""
        return self.scale_by is not None and self.element is None

    @property
    def element_type(self) -> DType | None:
        """The float type of the values, scaled or cast."""
        return self.element or self.cast

    @property
    def floats(self) -> ScaledFloats | None:
        """The rules of its scales, if it has an `element`."""
        return None if self.element is None else ScaledFloats(self.element, self.scale)

    @property
    def dense(self) -> "QuantFormat | None":
        """The same without sparsity."""
        if not self.sparsity:
            return self
        return self.model_copy(update={"sparsity": None}) if self.rounds else None

    @property
    def top(self) -> int:
        """The largest code of the first word."""
        return (1 << self.bits) - 1 if self.zero_point else (1 << self.bits - 1) - 1

    @property
    def refinement(self) -> int:
        """How many steps of the last word make one step of the first."""
        return 1 << (self.bits - 1) * (self.words - 1)

    def nbytes(self, shape: tuple[int, ...], plain_bits: float = 32) -> int:
        """What a chip stores: elements, scales, zero points, and the place of each value that sparsity keeps.

        `plain_bits` is the size of a value that is not rounded.
        """
        count, width = prod(shape), prod(shape[-1:])
        bits = self.element_type.bits if self.element_type else self.bits * self.words if self.integer else plain_bits
        if self.sparsity:
            kept, among = self.sparsity
            count = prod(shape[:-1]) * ceil(width / among) * kept
            bits += (among - 1).bit_length()
        shared = self._groups(shape) * (self.scale.bits + self.bits * self.zero_point)
        above = DType.F32.bits if self.scale is DType.E4M3 else 0
        return ceil((count * bits + shared + above) / 8) if count else 0

    def scales(self, x: Array) -> Array:
        """Each value's scale, in an array that broadcasts to `x`. For integer codes, the step of the first word."""
        if self.element is not None:
            _, scales, tensor_scale = self.split(x)
            return np.asarray(scales.astype(np.float64) * tensor_scale)
        spread = self.largest(x) + self.largest(-x) if self.zero_point else self.largest(np.abs(x))
        return DType.F32.round(spread / self.top)

    def round(self, x: Array) -> Array:
        """What is read back after storing `x`, as float64. One NaN or infinity makes its whole group NaN."""
        return np.asarray(self.read_back(x), np.float64)

    def read_back(self, x: Array) -> Array:
        """As `round`, in whichever NumPy type holds the values with the least work."""
        x = np.asarray(x)
        if (floats := self.floats) is not None and is_large(x) and (run := self._run(x.shape)):
            return floats.read_back(self.pruned(x).reshape(-1, run)).reshape(x.shape)
        return self.split(x).values()

    def split(self, x: Array) -> Scaled:
        """The elements and the scales that store `x`. Integer codes count from their zero point.

        For scaled floats, values that were read back from the format give the very same elements and scales again,
        as long as their groups are whole.
        """
        x = self.pruned(x)
        if (floats := self.floats) is not None:
            x = floats.carried(x)
            peaks = self._by_group(np.abs(x))
            tensor_scale = floats.tensor_scale(peaks)
            scales = self._by_value(floats.scales(peaks, tensor_scale), x.shape)
            return Scaled(floats.elements(x, scales, tensor_scale), scales, tensor_scale)
        if self.integer:
            return self._codes(np.asarray(x, np.float64))
        return Scaled(x if self.cast is None else self.cast.round(x), np.ones((), np.float32))

    def pruned(self, x: Array) -> Array:
        """With zeros for the values that sparsity drops."""
        x = np.asarray(x)
        x = x if x.dtype in (np.float32, np.float64) else x.astype(np.float64)
        return pruned(x, *self.sparsity) if self.sparsity else x

    def largest(self, x: Array) -> Array:
        """The largest value in each group, at least zero, in an array that broadcasts to `x`."""
        return self._by_value(self._by_group(x), x.shape)

    def _codes(self, x: Array) -> Scaled:
        with np.errstate(all="ignore"):
            scale = self.scales(x)
            divisor = np.where(scale == 0, 1, scale)
            low = -np.rint(self.largest(-x) / divisor) if self.zero_point else -self.top
            high = low + self.top if self.zero_point else self.top
            return Scaled(np.rint(np.clip(x / divisor, low, high) * self.refinement) / self.refinement, scale)

    def _run(self, shape: tuple[int, ...]) -> int | None:
        """The size of a group, if each is an equal run of neighbouring values."""
        if self.scale_by == "block" and shape[-1] % self.block == 0:
            return self.block
        return prod(shape) if self.scale_by == "tensor" else shape[-1] if self.scale_by == "row" else None

    def _blocked_axes(self, rank: int) -> range:
        """Those that are cut into blocks, last first."""
        count = 2 if self.scale_by == "tile" else 1 if self.scale_by == "block" else 0
        return range(-1, -1 - min(count, rank), -1)

    def _groups(self, shape: tuple[int, ...]) -> int:
        if self.scale_by is None:
            return 0
        if self.scale_by == "tensor" or not shape:
            return 1
        if axes := self._blocked_axes(len(shape)):
            return prod(shape[: axes[-1]]) * prod(ceil(shape[axis] / self.block) for axis in axes)
        return prod(shape[:-1]) if self.scale_by == "row" else shape[self.axis % len(shape)]

    def _by_group(self, x: Array) -> Array:
        """The largest value of each group, at least zero."""
        if self.scale_by == "tensor" or x.ndim == 0 or x.size == 0:
            return np.asarray(x.max(initial=0))
        if axes := self._blocked_axes(x.ndim):
            for axis in axes:
                x = np.maximum.reduceat(x, np.arange(0, x.shape[axis], min(self.block, x.shape[axis])), axis)
            return np.asarray(np.maximum(x, 0))
        others = tuple(axis for axis in range(x.ndim) if axis != self.axis % x.ndim)
        return np.asarray(x.max(axis=-1 if self.scale_by == "row" else others, keepdims=True, initial=0))

    def _by_value(self, by_group: Array, shape: tuple[int, ...]) -> Array:
        """One for each group, repeated so that it broadcasts to `shape`."""
        for axis in self._blocked_axes(by_group.ndim):
            repeated = np.repeat(by_group, min(self.block, shape[axis]), axis)
            by_group = repeated.swapaxes(axis, -1)[..., : shape[axis]].swapaxes(axis, -1)
        return by_group


ONE_WORD = QuantFormat(scale_by="block")
TWO_WORDS = QuantFormat(scale_by="block", words=2)
MXFP4 = QuantFormat(element="e2m1", scale_by="block", block=32, scale="e8m0")
MXFP6 = QuantFormat(element="e2m3", scale_by="block", block=32, scale="e8m0")
MXFP8 = QuantFormat(element="e4m3", scale_by="block", block=32, scale="e8m0")
NVFP4 = QuantFormat(element="e2m1", scale_by="block", block=16, scale="e4m3")
NAMED_FORMATS: Mapping[str, QuantFormat] = {"mxfp4": MXFP4, "mxfp6": MXFP6, "mxfp8": MXFP8, "nvfp4": NVFP4}
