"""Text from the bytes of a file, however an editor has saved it."""

import codecs
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from numerics import ShimsError

Text: TypeAlias = str | os.PathLike[str] | Iterable[str]
"""The text itself, the `Path` of its file, or its pieces in order. `Path("-")` is stdin."""

STDIN = "-"
PIECE = 1 << 16


def decoded(data: bytes) -> str:
    """UTF-8 or UTF-16, with no byte order mark and with plain newlines."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ShimsError(f"not UTF-8 or UTF-16 text, at byte {error.start}. Save it as UTF-8") from None


def once_each(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    """A file's keys and values. JSON lets the last of two equal keys win, which would hide an edit."""
    found: dict[str, object] = {}
    for name, value in pairs:
        if name in found:
            raise ShimsError(f"{name!r} is set twice")
        found[name] = value
    return found


def text_name(text: Text) -> str:
    """What messages call it."""
    if not isinstance(text, os.PathLike):
        return "the text"
    return "stdin" if os.fspath(text) == STDIN else os.fspath(text)


def text_pieces(text: Text) -> Iterator[str]:
    """A text of any length, at most `PIECE` characters at a time. A file reads as `decoded` would give it."""
    if isinstance(text, os.PathLike):
        pieces: Iterable[object] = _file_pieces(text)
    elif isinstance(text, str):
        if os.path.isfile(text):  # noqa: PTH113  # Path raises for a name that is too long, as most texts are
            raise ShimsError(f"a str is the text itself, but {text!r} names a file. To read it, pass Path({text!r})")
        pieces = [text]
    else:
        pieces = text if isinstance(text, Iterable) and not isinstance(text, bytes) else [text]
    empty = True
    for piece in pieces:
        if not isinstance(piece, str):
            raise ShimsError(f"a text is a str, a Path or an iterable of str, not {type(piece).__name__}")
        empty = empty and not piece
        yield from (piece[at : at + PIECE] for at in range(0, len(piece), PIECE))
    if empty:
        raise ShimsError(f"{text_name(text)} is empty")


def _file_pieces(path: os.PathLike[str]) -> Iterator[str]:
    try:
        if os.fspath(path) != STDIN:
            with Path(path).open("rb") as file:
                yield from _decoding(file)
        elif sys.stdin:
            yield from _decoding(sys.stdin.buffer)
    except OSError as error:
        raise ShimsError(f"{text_name(path)}: {error.strerror or error}") from None
    except ShimsError as error:
        raise ShimsError(f"{text_name(path)}: {error}") from None


def _decoding(file: BinaryIO) -> Iterator[str]:
    data, read = file.read(PIECE), 0
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(json.detect_encoding(data))(), translate=True)
    while True:
        read += len(data)
        try:
            piece = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            at = read - len(error.object) + error.start
            raise ShimsError(f"not UTF-8 or UTF-16, at byte {at}: a binary file, or text to save as UTF-8") from None
        if control := re.search("[\0-\6]" if read <= PIECE else "\0", piece):  # a long corpus may hold a stray one
            raise ShimsError(f"a binary file, not text: it holds the control character U+{ord(control[0]):04X}")
        yield piece
        if not data:
            return
        data = file.read(PIECE)
