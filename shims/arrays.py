"""Named arrays in .npz files."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from math import prod
from pathlib import Path
from typing import IO

import numpy as np

from numerics import Array, DType, ShimsError
from numerics.files import replacing


class StoredArray:
    """An array in an open .npz file. Slices of its first axis, taken in order, read no more than they hold."""

    def __init__(self, path: Path, member: IO[bytes]) -> None:
        self._path, self._member = path, member
        first_format = np.lib.format.read_magic(member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_format else np.lib.format.read_array_header_2_0
        self.shape, self._by_column, self._dtype = read_header(member)
        self._start = member.tell()
        if self._dtype.hasobject:
            raise ShimsError(f"{path}: {member.name} holds Python objects, which are not loaded. Save numeric arrays.")

    @cached_property
    def whole(self) -> Array:
        with _reading(self._path):
            self._member.seek(0)
            return np.lib.format.read_array(self._member)

    def __getitem__(self, rows: slice) -> Array:
        if self._by_column:  # its rows are scattered over the file
            return self.whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = prod(self.shape[1:]) * self._dtype.itemsize
        with _reading(self._path):
            self._member.seek(self._start + start * row_bytes)
            data = self._member.read((stop - start) * row_bytes)
            return np.frombuffer(data, self._dtype).reshape(stop - start, *self.shape[1:])


@contextmanager
def stored_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    with ExitStack() as opened:
        with _reading(path):
            archive = opened.enter_context(zipfile.ZipFile(path))
            members = {name: opened.enter_context(archive.open(name)) for name in archive.namelist()}
            arrays = {name.removesuffix(".npy"): StoredArray(path, member) for name, member in members.items()}
        yield arrays


def read_arrays(path: Path) -> dict[str, Array]:
    with stored_arrays(path) as arrays:
        return {name: array.whole for name, array in arrays.items()}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ShimsError:
        raise
    except OSError as error:
        raise ShimsError(f"{path}: {error.strerror or error}") from None
    except Exception as error:  # a damaged archive raises errors of many kinds
        raise ShimsError(f"{path}: not a .npz file as numpy.savez(file, name=array) writes: {error}") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Under exactly this name, and with any keys, neither of which `numpy.savez` allows."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, portable(array))


def portable(array: Array) -> Array:
    """NumPy itself knows neither bf16 nor the floats of a byte or less, and f32 holds them all exactly."""
    dtype = DType.of(array.dtype)
    return array.astype(np.float32) if dtype is DType.BF16 or (dtype.is_float and dtype.itemsize == 1) else array
