"""A lazy handle on constant data."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache
from math import prod

import numpy as np

from numerics.dtypes import Array, Bytes, DType
from numerics.formats import WeightFormat
from numerics.quant import NVFP4
from numerics.scaled_weights import FP8_BY_ROW, finite_peak, nvfp4_rows

PIECE = 1 << 18
"""Values handled at a time when a tensor is converted: small enough to stay in a core's cache."""
LITERAL_VALUES = 64
"""An array of no more values than this is identified by its bytes, so that equal ones are one constant."""


def stored_as(dtype: DType) -> WeightFormat | DType:
    """The format of a tensor whose values have this type and are stored as they are."""
    return WeightFormat.F32 if dtype is DType.F32 else dtype


def format_bits(format: WeightFormat, shape: tuple[int, ...]) -> float | None:
    """`Tensor.bits` of matrices that are encoded in a format."""
    quant = {WeightFormat.NVFP4: NVFP4, WeightFormat.FP8: FP8_BY_ROW}.get(format)
    return 8 * quant.nbytes(shape[-2:]) / prod(shape[-2:]) if quant and prod(shape) else None


@dataclass(frozen=True)
class Tensor:
    """Shape and storage are known at once; nothing is read until the values are asked for.

    The data is seen as `rows` rows of `width` values, the last axis. `read(start, stop)` gives those
    rows as they are stored, `(stop - start, row_bytes)`, and may be called from several threads.
    Two handles are equal when they are known to hold the same data, which their `identity` tells.
    """

    shape: tuple[int, ...]
    format: WeightFormat | DType
    read: Callable[[int, int], Bytes] = field(compare=False, repr=False)
    identity: Hashable = field(default_factory=object, repr=False)
    bits: float | None = field(default=None, compare=False, repr=False)
    """What a value takes on a chip, if less than in these rows, which each repeat the scales that they share."""
    costly: bool = field(default=False, compare=False, repr=False)
    """However small it is, it is worked out from a weight, so planning must not read it."""

    @staticmethod
    def of(array: Array) -> "Tensor":
        """A snapshot of an array. As in a checkpoint, f16 and bf16 are ways of storing f32 values."""
        dtype = DType.of(array.dtype)
        data = np.array(array, dtype.numpy, order="C")
        format = WeightFormat(dtype) if dtype in (DType.F32, DType.F16, DType.BF16) else dtype
        read = Tensor.computed(data.shape, dtype, lambda: data).read
        return Tensor(data.shape, format, read, data.tobytes() if data.size <= LITERAL_VALUES else object())

    @staticmethod
    def computed(shape: tuple[int, ...], dtype: DType, compute: Callable[[], Array]) -> "Tensor":
        """The array that `compute` gives when it is first needed."""

        @cache
        def stored() -> Bytes:
            with np.errstate(over="ignore"):
                data = np.ascontiguousarray(compute(), dtype.numpy)
            return data.reshape(prod(shape[:-1]), prod(shape[-1:])).view(np.uint8)

        return Tensor(shape, stored_as(dtype), lambda start, stop: stored()[start:stop])

    @staticmethod
    def stacked(tensors: Sequence["Tensor"]) -> "Tensor":
        """Tensors of one shape and format, along a new first axis."""
        first, each = tensors[0], max(1, tensors[0].rows)

        def read(start: int, stop: int) -> Bytes:
            tops = range(start - start % each, stop, each)
            pieces = [tensors[top // each].read(max(start - top, 0), min(stop - top, each)) for top in tops]
            return np.concatenate(pieces) if pieces else first.read(0, 0)

        return Tensor((len(tensors), *first.shape), first.format, read, tuple(tensors), first.bits)

    def at(self, index: int) -> "Tensor":
        """One matrix of a stack."""
        return self.between(index * self.shape[-2], (index + 1) * self.shape[-2])

    def between(self, first: int, last: int) -> "Tensor":
        """The rows from `first` up to `last`, as a matrix."""
        shape, identity = (last - first, self.width), (self, first)
        return replace(
            self, shape=shape, read=lambda start, stop: self.read(first + start, first + stop), identity=identity
        )

    @property
    def dtype(self) -> DType:
        """The type of the values. Every weight format decodes to f32."""
        return DType.F32 if isinstance(self.format, WeightFormat) else self.format

    @property
    def origin(self) -> str | None:
        """Text that stands for this data in any process; `None` if its identity lasts only in this one."""
        return _spelled((self.shape, self.format, self.identity))

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return prod(self.shape[-1:])

    @property
    def row_bytes(self) -> int:
        if isinstance(self.format, WeightFormat):
            return self.format.nbytes(self.width)
        return self.format.itemsize * self.width

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def chip_bytes(self) -> float:
        """On a chip, which stores each scale once, and packs elements that are smaller than a byte."""
        bits = self.bits or (self.format.bits if isinstance(self.format, DType) else None)
        return self.nbytes if bits is None else round(prod(self.shape) * bits) / 8

    def pieces(self, multiple: int = 1) -> Iterator[tuple[int, int]]:
        """Ranges of rows, about `PIECE` values each, that start at multiples of `multiple`."""
        step = max(1, PIECE // max(1, self.width * multiple)) * multiple
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def decoded(self, start: int, stop: int) -> Array:
        """The values of some rows, `(stop - start, width)`."""
        stored = self.read(start, stop)
        if isinstance(self.format, WeightFormat):
            return self.format.decode(stored)
        return np.ascontiguousarray(stored).view(self.format.numpy)

    def values(self) -> Array:
        """All the values, in a new array."""
        out = np.empty((self.rows, self.width), self.dtype.numpy)
        for start, stop in self.pieces() if out.size else ():
            out[start:stop] = self.decoded(start, stop)
        return out.reshape(self.shape)

    def encoded(self, format: WeightFormat) -> "Tensor":
        """The same values in another format, converted as they are read."""
        if format is self.format:
            return self
        format.check_encodable(self.width)
        if format is WeightFormat.NVFP4 and all(self.shape):
            return self._in_nvfp4()
        bits = format_bits(format, self.shape)
        return Tensor(
            self.shape, format, lambda start, stop: format.encode(self.decoded(start, stop)), (self, format), bits
        )

    def _in_nvfp4(self) -> "Tensor":
        """Each matrix has one scale above those of its blocks, which takes a pass over it when it is first read."""
        format, shape = WeightFormat.NVFP4, self.shape
        if len(shape) > 2:
            return replace(Tensor.stacked([self.at(n)._in_nvfp4() for n in range(prod(shape[:-2]))]), shape=shape)
        peak = cache(lambda: max(finite_peak(self.decoded(start, stop)) for start, stop in self.pieces()))

        def read(start: int, stop: int) -> Bytes:
            rows = self.decoded(start, stop).astype(np.float32, copy=False)
            return nvfp4_rows(rows, peak()) if rows.size else format.encode(rows)

        return Tensor(shape, format, read, (self, format), format_bits(format, shape))

    def __reduce__(self) -> tuple[object, ...]:
        return stored_tensor, (self.shape, self.format, stored_bytes(self), isinstance(self.identity, bytes), self.bits)

    def __deepcopy__(self, memo: object = None) -> "Tensor":
        """It never changes, so a copy need not read it."""
        return self

    __copy__ = __deepcopy__


def stored_bytes(tensor: Tensor) -> Bytes:
    """All its rows, as they are stored."""
    return np.ascontiguousarray(tensor.read(0, tensor.rows))


def stored_tensor(
    shape: tuple[int, ...],
    format: WeightFormat | DType,
    stored: Bytes,
    literal: bool | None = None,
    bits: float | None = None,
) -> Tensor:
    """A tensor whose rows are stored as these bytes. They identify a `literal`, which by default a small one is."""
    literal = stored.size <= LITERAL_VALUES if literal is None else literal
    tensor = Tensor(
        shape, format, lambda start, stop: stored[start:stop], stored.tobytes() if literal else object(), bits
    )
    if stored.dtype != np.uint8 or stored.shape != (tensor.rows, tensor.row_bytes):
        raise ValueError(f"{stored.dtype}{list(stored.shape)} is not how {format}{list(shape)} is stored")
    return tensor


def _spelled(identity: object) -> str | None:
    match identity:
        case Tensor():
            return identity.origin
        case tuple():
            parts = [_spelled(part) for part in identity]
            return None if None in parts else str(parts)
        case str() | int() | float() | bytes() | type() | None:
            return repr(identity)
    if is_dataclass(identity) and type(identity).__eq__ is not object.__eq__:
        return _spelled((type(identity), *(getattr(identity, each.name) for each in fields(identity) if each.compare)))
    return None
