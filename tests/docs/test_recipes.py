"""The recipes quote the source as it is, and their other blocks run."""

import re

import pytest

from registry.rewrites.fusion import FUSION
from tests.docs.pages import DOCS, blocks, shell


@pytest.mark.parametrize("page", sorted(page.name for page in DOCS.glob("adding-*.md")))
def test_a_recipe(page, tmp_path):
    assert blocks(page)
    for language, block in blocks(page):
        if language == "sh":
            assert all(shell(tmp_path, line) for line in block.splitlines())
        elif quoted := re.fullmatch(r"# (\S+\.py)\n(.*)", block, re.DOTALL):
            assert quoted[2] in (DOCS.parent / quoted[1]).read_text("utf-8")
        else:
            exec(block, {})


def test_the_architecture_page_runs_and_lists_the_fusions_in_order():
    for _, block in blocks("architecture.md"):
        exec(block, {})
    rules = (DOCS / "architecture.md").read_text("utf-8").partition("## Rules")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", rules, re.MULTILINE) == [rule.name for rule in FUSION]
