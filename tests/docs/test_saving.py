"""The page on saving graphs does what it says."""

from tests.docs.pages import blocks, shell


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, block in blocks("saving.md"):
        if language == "python":
            exec(block, {})
        else:
            assert "cube" in shell(tmp_path, block.strip())
