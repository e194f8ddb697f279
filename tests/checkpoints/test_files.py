import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from shims.checkpoints import CheckpointError, open_checkpoint
from shims.checkpoints.files import read_json, read_text
from tests.checkpoints.raw_gguf import LLAMA, f32, gguf_bytes

ROWS = np.arange(256 * 64, dtype=np.float32).reshape(256, 64)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_text_reads_alike_in_every_encoding(tmp_path, encoding, mark):
    (path := tmp_path / "a.json").write_bytes((mark + '{\r\n"é": "🦙"\r}\n').encode(encoding))
    assert read_text(path) == '{\n"é": "🦙"\n}\n'
    assert read_json(path) == {"é": "🦙"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b" \n", "empty"), (b'{"a": 1,', "not valid JSON.*line 1"), (b'"\xe9"', "not UTF-8"), (b"3", "expected a JSON")],
)
def test_bad_json_names_the_file_and_the_cause(tmp_path, data, cause):
    (path := tmp_path / "a.json").write_bytes(data)
    with pytest.raises(CheckpointError, match=rf"a\.json: {cause}"):
        read_json(path)


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CheckpointError, match="pipe: not a regular file"):
        open_checkpoint(tmp_path / "pipe")
    with pytest.raises(CheckpointError, match="absent: No such file"):
        read_text(tmp_path / "absent")


def test_threads_read_at_once(open_gguf):
    tensor = open_gguf(LLAMA, [f32("w", ROWS)]).tensors["w"]
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda row: tensor.decoded(row, row + 1), range(256)))
    np.testing.assert_array_equal(np.vstack(rows), ROWS)


def test_short_reads_are_continued(open_gguf, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, offset: preadv(fd, [buffers[0][:1001]], offset))
    np.testing.assert_array_equal(open_gguf(LLAMA, [f32("w", ROWS)]).tensors["w"].values(), ROWS)


def test_a_file_that_shrinks_is_an_error(open_gguf, tmp_path):
    tensor = open_gguf(LLAMA, [f32("w", ROWS)]).tensors["w"]
    os.truncate(tmp_path / "model.gguf", 4096)
    with pytest.raises(CheckpointError, match=r"model\.gguf: the file has changed"):
        tensor.values()


def test_a_file_that_is_replaced_keeps_its_old_values(open_gguf, tmp_path):
    tensor = open_gguf(LLAMA, [f32("w", ROWS)]).tensors["w"]
    (tmp_path / "new").write_bytes(gguf_bytes(LLAMA, [f32("w", -ROWS)]))
    (tmp_path / "new").replace(tmp_path / "model.gguf")
    np.testing.assert_array_equal(tensor.values(), ROWS)


def test_descriptors_close_without_waiting_for_the_collector(open_gguf):
    gc.collect()
    gc.disable()
    try:
        before = len(list(Path("/dev/fd").iterdir()))
        for _ in range(5):
            open_gguf(LLAMA, [f32("blk.0.attn_q.bias", range(8))])
            with suppress(CheckpointError):
                open_gguf(b"GGUF")
        assert len(list(Path("/dev/fd").iterdir())) == before
    finally:
        gc.enable()
