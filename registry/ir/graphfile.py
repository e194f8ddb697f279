"""A graph in one file. It is a safetensors file whose tensors are all rows of bytes:

- `graph`: JSON, with the version and the description;
- `constant.N`: each weight, in its stored format;
- `checksums`: the CRC-32 of each of the others, in order.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import numpy as np

from numerics import Bytes, DType, ShimsError, Tensor
from numerics.files import replacing
from numerics.locks import fork_safe_lock
from numerics.tensor import stored_bytes, stored_tensor
from registry.ir.errors import GraphError
from registry.ir.graph import TensorGraph
from registry.ir.node import Node
from registry.ir.serialization import OPS, Encoded, decode, encode

VERSION = 1
MAX_DESCRIPTION_BYTES = 64 << 20
_CHECKSUM = np.dtype("<u4")


def write(graph: TensorGraph, path: Path) -> None:
    tensors = _contents(graph)
    with replacing(path) as file:
        file.write(_header(tensors))
        try:
            checksums = [_checksum(tensor, file.write) for tensor in tensors.values()]
        except ShimsError as error:
            raise GraphError(f"cannot save {path}, since a weight cannot be read: {error}") from None
        file.write(np.array(checksums, _CHECKSUM).tobytes())


def read(path: Path, tensors: Mapping[str, Tensor], build_custom: Callable[..., Node]) -> TensorGraph:
    """From the file's tensors, in their order. Each weight is held to its checksum when it is first read."""
    try:
        document = _document(tensors)
        names = [name for name in tensors if name != "checksums"]
        if "checksums" not in tensors or tensors["checksums"].nbytes != len(names) * _CHECKSUM.itemsize:
            raise GraphError("it is damaged: it has no checksum for each tensor")
        checksums = np.frombuffer(stored_bytes(tensors["checksums"]), _CHECKSUM).tolist()
        expected = dict(zip(names, checksums, strict=True))
        if _checksum(tensors["graph"]) != expected["graph"]:
            raise GraphError("it is damaged: its description does not match its checksum")
        weights = {name: _guarded(path, name, tensors[name], expected[name]) for name in names}
        graph = decode(Encoded(document, weights, OPS, build_custom))
        _check(graph, document)
    except ShimsError as error:
        raise GraphError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None
    return graph


def _contents(graph: TensorGraph) -> dict[str, Tensor]:
    description, tensors, classes, _ = encode(graph).by_name()
    _check(graph, description)
    if foreign := [kind.__qualname__ for mnemonic, kind in classes.items() if OPS.get(mnemonic) is not kind]:
        raise GraphError(f"{foreign[0]} is not one of shims.ops. Define it as a CustomOp, or pickle the graph.")
    text = json.dumps({"version": VERSION, **description}, separators=(",", ":")).encode()
    _check_length(len(text))
    return {"graph": stored_tensor((len(text),), DType.U8, np.frombuffer(text, np.uint8)[None]), **tensors}


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    shapes = {name: (tensor.rows, tensor.row_bytes) for name, tensor in tensors.items()}
    shapes["checksums"] = len(tensors), _CHECKSUM.itemsize
    entries, offset = {}, 0
    for name, (rows, row_bytes) in shapes.items():
        entries[name] = {"dtype": "U8", "shape": [rows, row_bytes], "data_offsets": [offset, offset + rows * row_bytes]}
        offset += rows * row_bytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text


def _document(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    if "graph" not in tensors:
        raise GraphError("it holds tensors but no graph. It may be a checkpoint, which load() takes by its folder.")
    _check_length(tensors["graph"].nbytes)
    try:
        document = json.loads(stored_bytes(tensors["graph"]).tobytes())
    except (ValueError, RecursionError) as error:
        raise GraphError(f"it is damaged: its description is not valid JSON: {error}") from None
    if not isinstance(document, dict) or type(version := document.get("version")) is not int:
        raise GraphError("it is damaged: its description has no version")
    if version != VERSION:
        raise GraphError(f"it has version {version}, but this chip-shims reads version {VERSION}. Upgrade chip-shims.")
    return document


def _check(graph: TensorGraph, description: Mapping[str, object]) -> None:
    """A file holds only what can be planned."""
    if "planned" in description:
        raise GraphError("this graph has been planned for one chip. Save the graph that was given to plan().")
    graph.check()


def _check_length(nbytes: int) -> None:
    if nbytes > MAX_DESCRIPTION_BYTES:
        raise GraphError(f"the graph's description takes {nbytes:,} bytes, over the limit of {MAX_DESCRIPTION_BYTES:,}")


def _checksum(tensor: Tensor, write: Callable[[memoryview], object] = lambda piece: None) -> int:
    """Of its stored bytes, which are read a piece at a time and passed to `write`."""
    checksum = 0
    for start, stop in tensor.pieces() if tensor.nbytes else ():
        piece = np.ascontiguousarray(tensor.read(start, stop)).data
        write(piece)
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _guarded(path: Path, name: str, tensor: Tensor, checksum: int) -> Tensor:
    lock, is_sound = fork_safe_lock(), cache(lambda: _checksum(tensor) == checksum)

    def read(start: int, stop: int) -> Bytes:
        with lock:
            if not is_sound():
                raise GraphError(f"{path}: it is damaged: the tensor {name!r} does not match its checksum")
        return tensor.read(start, stop)

    return Tensor(tensor.shape, tensor.format, read, (tensor.identity, checksum))
