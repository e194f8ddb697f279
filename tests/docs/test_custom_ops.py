"""The page on custom operators does what it says."""

import numpy as np

from shims import load_ops
from tests.docs.pages import blocks
from tests.support.custom import forgetting


def test_the_page(tmp_path):
    page = {}
    (tmp_path / "my_kernels.py").write_text("def head(x, k, out): out[...] = x[..., :k]")
    with forgetting(tmp_path):
        for language, block in blocks("custom-ops.md"):
            if language == "python":
                exec(block, page)
            else:
                (tmp_path / "ops.yaml").write_text(block)
        assert load_ops(tmp_path / "ops.yaml")["demo::head"].run(np.arange(5), 2).tolist() == [0, 1]
