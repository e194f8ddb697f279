"""GGUF built byte by byte, for files that the gguf package would refuse to write."""

import struct
from dataclasses import dataclass

import numpy as np

LAYOUTS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9

LLAMA = {
    "general.architecture": "llama",
    "llama.vocab_size": 8,
    "llama.context_length": 64,
    "llama.embedding_length": 8,
    "llama.feed_forward_length": 16,
    "llama.block_count": 1,
    "llama.attention.head_count": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}


@dataclass
class Raw:
    """A value given as its type's number and its bytes."""

    kind: int
    data: bytes


def string(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def scalar(kind, value):
    return Raw(kind, struct.pack("<" + LAYOUTS[kind], value))


def raw(value):
    match value:
        case Raw():
            return value
        case str() | bytes():
            return Raw(STRING, string(value))
        case list():
            items = [raw(item) for item in value]
            head = struct.pack("<IQ", items[0].kind if items else 0, len(items))
            return Raw(ARRAY, head + b"".join(item.data for item in items))
        case _:
            return scalar({bool: 7, int: 11, float: 6}[type(value)], value)


def f32(name, array):
    return name, np.shape(array), 0, np.float32(array).tobytes()


def gguf_bytes(keys, tensors=(), *, version=3, alignment=32):
    """`keys` is a dict, in which `None` leaves a key out, or pairs. A tensor is (name, shape, type, bytes)."""
    pairs = [
        (key, raw(value)) for key, value in (keys.items() if isinstance(keys, dict) else keys) if value is not None
    ]
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(pairs))
    header += b"".join(string(key) + struct.pack("<I", value.kind) + value.data for key, value in pairs)
    data = b""
    for name, shape, kind, stored in tensors:
        data += bytes(-len(data) % alignment)
        header += string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, len(data))
        data += stored
    return header + bytes(-len(header) % alignment if tensors else 0) + data
