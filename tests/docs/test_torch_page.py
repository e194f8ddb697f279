"""The page on PyTorch does what it says."""

import pytest

from tests.docs.pages import blocks, shell


@pytest.mark.filterwarnings("ignore::shims.torch.FallbackWarning")
def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = {}
    for language, block in blocks("torch.md"):
        if language == "python":
            exec(block, page)
        elif language == "sh":
            assert "cube" in shell(tmp_path, block.strip())
    assert page["y"].shape == (8, 10) and page["graph"].outputs["output"].type.shape == (32, 10)
