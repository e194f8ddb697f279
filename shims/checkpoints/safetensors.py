"""The safetensors format: a length, a JSON header, then the data. An index lists the shards of a large model."""

from pathlib import Path

from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter

from numerics import DType, Tensor, WeightFormat
from shims.checkpoints.errors import CheckpointError, reading
from shims.checkpoints.files import Source, parse_json, read_json

MAX_HEADER_BYTES = 100_000_000

_FORMATS: dict[str, WeightFormat | DType] = {
    "F32": WeightFormat.F32,
    "F16": WeightFormat.F16,
    "BF16": WeightFormat.BF16,
    "F64": DType.F64,
    "F8_E4M3": DType.E4M3,
    "F8_E5M2": DType.E5M2,
    "F8_E4M3FNUZ": DType.E4M3FNUZ,
    "F8_E5M2FNUZ": DType.E5M2FNUZ,
    "F8_E8M0": DType.E8M0,
    "I64": DType.I64,
    "I32": DType.I32,
    "I16": DType.I16,
    "I8": DType.I8,
    "U8": DType.U8,
    "BOOL": DType.BOOL,
}


class _Entry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...] = Field(max_length=32)
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


class _Index(BaseModel):
    weight_map: dict[str, str] = Field(min_length=1)


_HEADER = TypeAdapter(dict[str, _Entry])


def read_tensors(path: Path) -> dict[str, Tensor]:
    source = Source(path)
    source.require(8, "the header's length")
    length = int.from_bytes(source.head(8), "little")
    if length > MAX_HEADER_BYTES:
        raise source.error(f"not a safetensors file: its header would take {length:,} bytes")
    source.require(8 + length, "the header")
    header = parse_json(source.read(8, length).tobytes(), path)
    header.pop("__metadata__", None)
    with reading(path):
        entries = _HEADER.validate_python(header)

    tensors, taken = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, stop = entry.data_offsets
        if entry.dtype not in _FORMATS:
            raise source.error(f"tensor {name!r} has type {entry.dtype}. Supported: {', '.join(_FORMATS)}.")
        tensors[name] = tensor = source.tensor(name, entry.shape, _FORMATS[entry.dtype], 8 + length + start)
        if stop - start != tensor.nbytes:
            raise source.error(f"tensor {name!r} is given {stop - start:,} bytes, but needs {tensor.nbytes:,}")
        if start < taken:
            raise source.error(f"tensor {name!r} overlaps the one before it")
        source.require(8 + length + stop, f"tensor {name!r}")
        taken = stop
    return tensors


def read_index(path: Path) -> dict[str, str]:
    """The name of the shard that holds each tensor."""
    with reading(path):
        shard_of = _Index.model_validate(read_json(path)).weight_map
    for shard in set(shard_of.values()):
        if Path(shard).name != shard or not shard.isprintable():
            raise CheckpointError(f"{path}: shard {shard!r} is not the name of a file beside the index")
    return shard_of
