import pytest

from shims.checkpoints import open_checkpoint
from tests.checkpoints.raw_gguf import gguf_bytes


@pytest.fixture
def open_gguf(tmp_path):
    """Opens a file made of the given bytes, or of the given keys and tensors."""

    def opened(contents, tensors=(), **options):
        path = tmp_path / "model.gguf"
        path.unlink(missing_ok=True)
        path.write_bytes(contents if isinstance(contents, bytes) else gguf_bytes(contents, tensors, **options))
        return open_checkpoint(path)

    return opened
