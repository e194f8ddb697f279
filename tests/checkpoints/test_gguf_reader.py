import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from shims.checkpoints import CheckpointError
from shims.checkpoints.gguf import reader
from tests.checkpoints.raw_gguf import ARRAY, LAYOUTS, STRING, Raw, f32, gguf_bytes, scalar

PLAIN = {"general.architecture": "plain"}
ONES = f32("w", np.ones((2, 32)))


def read(tmp_path, *arguments, **options):
    (path := tmp_path / "model.gguf").write_bytes(gguf_bytes(*arguments, **options))
    return reader.read_file(path)


def nested(depth):
    return Raw(ARRAY, struct.pack("<IQ", ARRAY, 1) * (depth - 1) + struct.pack("<IQ", 0, 0))


@pytest.mark.parametrize("version", [2, 3])
def test_every_value_type_reads_as_in_the_gguf_package(tmp_path, version):
    values = {
        kind: -1.5 if code in "fd" else True if code == "?" else -100 if code.islower() else np.iinfo(code).max
        for kind, code in LAYOUTS.items()
    }
    keys = {f"one.{kind}": scalar(kind, value) for kind, value in values.items()}
    keys |= {f"many.{kind}": [scalar(kind, value), scalar(kind, 0)] for kind, value in values.items()}
    keys |= {"text": "naïve 🦙", "texts": ["", "a\0b", "中"]}
    metadata, _ = read(tmp_path, keys, [ONES], version=version)
    oracle = gguf.GGUFReader(metadata.path)
    assert metadata.values == {key: oracle.fields[key].contents() for key in keys}


def test_arrays_may_be_empty_ragged_and_nested(tmp_path):
    keys = {"empty": [], "nested": [[1, 2], ["a"], [], [[True], [[0.5]]]], "after": 7}
    metadata, tensors = read(tmp_path, keys | {"deepest": nested(reader.MAX_NESTING)})
    assert {key: metadata.values[key] for key in keys} == keys
    assert tensors == {}


def test_a_header_longer_than_the_first_read(tmp_path):
    keys = {"long": "x" * 1_500_000, "many": [f"token {n}" for n in range(120_000)]}
    metadata, tensors = read(tmp_path, keys, [ONES])
    assert metadata.values == keys
    assert tensors["w"].values().sum() == 64


@pytest.mark.parametrize("alignment", [1, 8, 24, 4096])
def test_alignment_and_every_rank(tmp_path, alignment):
    shapes = [(), (3,), (2, 3), (0, 5), (2, 3, 5), (2, 1, 3, 7)]
    arrays = {str(shape): np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes}
    stored = [f32(name, array) for name, array in arrays.items()]
    _, tensors = read(tmp_path, {"general.alignment": scalar(4, alignment)}, stored, alignment=alignment)
    for name, array in arrays.items():
        np.testing.assert_array_equal(tensors[name].values(), array, strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64, np.float64])
def test_integer_and_double_tensors(tmp_path, dtype):
    array = (np.arange(-3, 3).reshape(2, 3) * 33.3).astype(dtype)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "plain")
    writer.add_tensor("w", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    np.testing.assert_array_equal(reader.read_file(tmp_path / "model.gguf")[1]["w"].values(), array, strict=True)


@pytest.mark.parametrize("name", ["Q8_1", "Q8_K", "IQ2_XXS", "IQ3_S", "IQ1_M", "TQ2_0"])
def test_other_tensor_types_are_refused_by_name(open_gguf, name):
    with pytest.raises(CheckpointError, match=rf"tensor 'w' has type {name}\. Supported: F32, .*Q6_K"):
        open_gguf(PLAIN, [("w", (1, 256), gguf.GGMLQuantizationType[name], bytes(512))])


def with_offset(offset):
    whole = gguf_bytes(PLAIN, [("w", (1,), 0, bytes(64))])
    at = whole.index(b"w") + 1 + 4 + 8 + 4
    return whole[:at] + struct.pack("<Q", offset) + whole[at + 8 :]


DAMAGE = {
    "the file is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "not a GGUF file: it begins with b'<!DO'": b"<!DOCTYPE html>",
    "this is a GGML file": b"tjgg" + bytes(60),
    "GGUF version 1 is not supported": gguf_bytes(PLAIN, version=1),
    "GGUF version 4 is not supported": gguf_bytes(PLAIN, version=4),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "with 1,099,511,627,776 tensors": b"GGUF" + struct.pack("<IQQ", 3, 1 << 40, 0),
    "with 1,099,511,627,776 keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 40),
    "the value of 'k' runs to byte": gguf_bytes({"k": Raw(STRING, struct.pack("<Q", 2**64 - 1))}),
    "with 4,000,000 items": gguf_bytes({"k": Raw(ARRAY, struct.pack("<IQ", 10, 4_000_000))}),
    "nests arrays over the limit of 64": gguf_bytes({"k": nested(reader.MAX_NESTING + 1)}),
    "unknown type 13": gguf_bytes({"k": Raw(13, bytes(8))}),
    "boolean other than 0 or 1": gguf_bytes({"k": Raw(7, b"\2")}),
    "'k' is not valid UTF-8": gguf_bytes({"k": b"\xff"}),
    "key 'k' appears twice": gguf_bytes([("k", 1), ("k", 1)]),
    "general.alignment is 0": gguf_bytes({"general.alignment": 0}),
    "general.alignment should be of type int": gguf_bytes({"general.alignment": "32"}),
    "general.architecture is missing": gguf_bytes({}),
    "tensor 'w' appears twice": gguf_bytes(PLAIN, [ONES, ONES]),
    "has 5 dimensions": gguf_bytes(PLAIN, [f32("w", np.ones((1,) * 5))]),
    "has type number 999": gguf_bytes(PLAIN, [("w", (1,), 999, bytes(4))]),
    "rows of 48, but q8_0 blocks hold 32": gguf_bytes(PLAIN, [("w", (2, 48), 8, bytes(102))]),
    "impossible shape": gguf_bytes(PLAIN, [("w", (0, 2**63), 0, b"")]),
    "tensor 'w' runs to byte 4,000,000,": gguf_bytes(PLAIN, [("w", (1000, 1000, 1000), 0, b"")]),
    "tensor 'w' runs to byte 9,223": with_offset(2**63),
    "not a multiple of 32": with_offset(4),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_with_no_large_allocation(open_gguf, cause):
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=r"model\.gguf: ") as caught:
            open_gguf(DAMAGE[cause])
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert cause in str(caught.value)


def test_every_truncation_is_noticed(open_gguf):
    whole = gguf_bytes(PLAIN | {"k": [["a"], [1]]}, [f32("v", [1, 2]), f32("w", [3])])
    for length in range(1, len(whole)):
        with pytest.raises(CheckpointError, match="truncated"):
            open_gguf(whole[:length])


@pytest.mark.parametrize(
    "value", [Raw(STRING, struct.pack("<Q", 1 << 29)), Raw(ARRAY, struct.pack("<IQ", 0, reader.MAX_ITEMS))]
)
def test_limits_hold_in_a_file_long_enough_to_pass_them(tmp_path, value):
    with (tmp_path / "sparse.gguf").open("wb") as file:
        file.write(gguf_bytes({"k": value}))
        file.truncate(1 << 30)
    with pytest.raises(CheckpointError, match="the value of 'k' takes the header over the limit"):
        reader.read_file(tmp_path / "sparse.gguf")
