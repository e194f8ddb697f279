"""Named arrays in .npz files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from numerics import Array, DType, ShimsError
from numerics.files import replacing


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name)) for name in archive.namelist()
            }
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
