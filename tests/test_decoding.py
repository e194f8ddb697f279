"""Users' text files, read a piece at a time."""

import io
from pathlib import Path

import numpy as np
import pytest

from shims import ShimsError
from shims.decoding import PIECE, text_pieces

TEXT = "a" * (PIECE - 1) + "\n" + "é€😀 line\n" * 20_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    pieces = list(text_pieces(path))
    assert "".join(pieces) == TEXT
    assert max(map(len, pieces)) <= PIECE


def test_a_str_an_iterable_and_stdin(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode("utf-8-sig"))))
    for text in TEXT, TEXT.splitlines(keepends=True), Path("-"):
        assert "".join(text_pieces(text)) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "text is empty"),
        (b"\xef\xbb\xbf", "text is empty"),
        (b"GGUF\3\0\0\0", "text: a binary file"),
        (bytes(range(128)), "text: a binary file"),
        (np.random.default_rng(0).bytes(999), "text: not UTF-8"),
        (b"a" * PIECE + b"caf\xe9 au lait", f"at byte {PIECE + 3}"),
        (b"cut \xe2\x82", "at byte 4"),
        (None, "text: No such file"),
    ],
    ids=["empty", "bom", "binary", "like utf-16", "random", "latin-1", "truncated", "missing"],
)
def test_what_is_not_a_text_is_refused(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(ShimsError, match=cause):
        list(text_pieces(tmp_path / "text"))


def test_the_name_of_a_file_is_not_taken_for_a_text():
    with pytest.raises(ShimsError, match="pass Path"):
        list(text_pieces(__file__))
    with pytest.raises(ShimsError, match="not bytes"):
        list(text_pieces(b"text"))
