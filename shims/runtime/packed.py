"""Weights that `shims warm` has packed ahead of time.

An entry is `MAGIC`, then blocks of the packed bytes, each after a CRC-32 of its key, its offset and itself. The key
covers the file that the weight came from, all that was done to it since, the packing, and our own source.
"""

import hashlib
import zlib
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

import numerics
import registry
from numerics import Bytes, Tensor
from registry.ir import Packing
from shims.runtime import store
from shims.target import host

MAGIC = b"shims weights 1\n"
BLOCK = 1 << 20
SMALLEST = 1 << 14
"""Less than this is packed as quickly as it is read."""


def key_of(packing: Packing, tensor: Tensor) -> str | None:
    """`None` if it cannot be kept. We cannot tell when the code of another package's packing has changed."""
    if packing.nbytes < SMALLEST or not type(packing).__module__.startswith("shims.") or tensor.origin is None:
        return None
    made_of = _source() + f"{host().name} {packing!r} {tensor.origin}".encode()
    return hashlib.sha256(made_of).hexdigest()[: store.KEY_LENGTH]


def pieces(packing: Packing, tensor: Tensor) -> Iterator[Bytes]:
    """As `packing.pieces(tensor)`. What is not kept, or is damaged, is packed again."""
    key = key_of(packing, tensor) if store.has("weights") else None
    done = 0 if key is None else (yield from _kept(key, packing.nbytes))
    for piece in packing.pieces(tensor) if key is None or done < packing.nbytes else ():
        if done < piece.nbytes:
            yield piece.reshape(-1)[done:] if done else piece
        done = max(0, done - piece.nbytes)


def keep(key: str, packing: Packing, tensor: Tensor) -> None:
    """Write the entry, unless it is there and sound."""
    if sum(block.nbytes for block in _kept(key, packing.nbytes)) == packing.nbytes:
        return
    with store.writing("weights", key) as file:
        file.write(MAGIC)
        waiting = bytearray()
        source = packing.pieces(tensor)
        for start in range(0, packing.nbytes, BLOCK):
            size = min(BLOCK, packing.nbytes - start)
            while len(waiting) < size and (piece := next(source, None)) is not None:
                waiting += piece.tobytes()
            block = waiting[:size].ljust(size, b"\0")  # a packing need not write the zeros at its end
            file.write(_checksum(key, start, block) + block)
            del waiting[:size]


def _kept(key: str, nbytes: int) -> Generator[Bytes, None, int]:
    """The sound blocks at the start of an entry, and then how many bytes they held."""
    done = 0
    with suppress(OSError), store.reading("weights", key) as file:
        sound = file.read(len(MAGIC)) == MAGIC
        while sound and done < nbytes:
            checksum, block = file.read(4), file.read(size := min(BLOCK, nbytes - done))
            if sound := len(block) == size and checksum == _checksum(key, done, block):
                yield np.frombuffer(block, np.uint8)
                done += size
    return done


def _checksum(key: str, offset: int, block: bytes | bytearray) -> bytes:
    return zlib.crc32(block, zlib.crc32(f"{key} {offset}".encode())).to_bytes(4, "little")


@cache
def _source() -> bytes:
    packages = Path(numerics.__file__).parent, Path(registry.__file__).parent, Path(__file__).parent.parent
    return hashlib.sha256(
        b"".join(file.read_bytes() for top in packages for file in sorted(top.rglob("*.py")))
    ).digest()
