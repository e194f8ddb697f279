"""Parses an ONNX file without reading its weights, by stepping over them in the protobuf encoding."""

from collections.abc import Iterator
from typing import TypeAlias

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, TensorProto

from shims.checkpoints.files import Source

Span: TypeAlias = tuple[int, int]

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
LONGEST_VARINT = 10
SMALL_TENSOR = 1024
"""A tensor of fewer bytes is read at once."""


def skeleton(source: Source) -> tuple[ModelProto, dict[str, Span]]:
    """The model without the bytes of its initializers, and where in the file each one's bytes lie."""
    source.require(1, "the model")
    model, spans = ModelProto(), dict[str, Span]()
    try:
        rest, graphs = _without(ModelProto.GRAPH_FIELD_NUMBER, source, (0, source.size))
        model.MergeFromString(rest)
        for graph in graphs:
            rest, tensors = _without(GraphProto.INITIALIZER_FIELD_NUMBER, source, graph)
            model.graph.MergeFromString(rest)
            for start, stop in tensors:
                tensor = model.graph.initializer.add()
                if stop - start < SMALL_TENSOR:
                    tensor.MergeFromString(source.read(start, stop - start).tobytes())
                    continue
                rest, data = _without(TensorProto.RAW_DATA_FIELD_NUMBER, source, (start, stop))
                tensor.MergeFromString(rest)
                if data:
                    spans[tensor.name] = data[-1]
    except DecodeError as error:
        raise source.error(f"not an ONNX file, or a damaged one: {error}") from None
    return model, spans


def _without(wanted: int, source: Source, message: Span) -> tuple[bytes, list[Span]]:
    """The bytes of a message less one field, and the contents of each occurrence of that field."""
    kept, found, (start, stop) = [], [], message
    for number, head, body, end in _sized_fields(source, message):
        if number == wanted:
            kept.append((start, head))
            found.append((body, end))
            start = end
    return b"".join(source.read(first, last - first).tobytes() for first, last in [*kept, (start, stop)]), found


def _sized_fields(source: Source, message: Span) -> Iterator[tuple[int, int, int, int]]:
    """Each one's number, where it starts, where its contents start, and where it ends."""
    at, stop = message
    while at < stop:
        head = source.read(at, min(2 * LONGEST_VARINT, stop - at)).tobytes()
        tag, used = _varint(head, 0)
        number, kind = divmod(tag, 8)
        if not number or kind not in (VARINT, FIXED64, SIZED, FIXED32):
            raise DecodeError(f"no field can start as the one at byte {at:,} does")
        value, used = _varint(head, used) if kind in (VARINT, SIZED) else (0, used)
        end = at + used + {VARINT: 0, FIXED64: 8, SIZED: value, FIXED32: 4}[kind]
        if end > stop:
            raise DecodeError(f"the field at byte {at:,} is cut short: it runs to {end:,}, past {stop:,}")
        if kind == SIZED:
            yield number, at, at + used, end
        at = end


def _varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : start + LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError("a number is cut short")
