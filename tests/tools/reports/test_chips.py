import json
import re
from pathlib import Path
from typing import assert_never

from shims import ClassId, chip_table
from shims.chips.catalog import SHIPPED
from tests.support.sketches import Sketch, Wired

PAGE = Path(__file__).parents[3] / "docs" / "chips.md"
TABLE = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)


def test_the_table_in_the_docs_is_current(request):
    table = chip_table(SHIPPED.keys()).markdown() + "\n"
    if request.config.getoption("--update-golden"):
        PAGE.write_text(TABLE.sub(lambda _: table, PAGE.read_text("utf-8")), "utf-8")
    assert TABLE.search(PAGE.read_text("utf-8"))[0] == table, "run pytest with --update-golden"


def test_every_kind_of_answer():
    class Older(Sketch):
        def supports(self, cls):
            if cls is ClassId.SOFTMAX:
                assert_never(cls)
            return super().supports(cls)

    report = chip_table({"wired": Wired(), "older": Older(refused={ClassId.GATHER: "no | <index>"})})
    wired, older = ({cls: answer.kind for cls, answer in chip.answers.items()} for chip in report.chips)
    assert [wired[cls] for cls in ("product", "move", "softmax")] == ["kernel", "emulated", "decomposed"]
    assert [older[cls] for cls in ("gather", "softmax")] == ["refused", "unanswered"]
    assert re.search(r"GATHER +emulated +refused \(1\)\n.*\n\(1\) no \| <index>\n", str(report), re.DOTALL)
    assert r"- (1) no \| \<index\>" in report.markdown()
    assert not report.ok


def test_broken_plug_ins_are_reported_beside_the_others(shims, tmp_path, monkeypatch):
    (tmp_path / "plugs-1.dist-info").mkdir()
    (tmp_path / "plugs-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: plugs\nVersion: 1\n")
    (tmp_path / "plugs-1.dist-info/entry_points.txt").write_text(
        "[shims.chips]\nabsent = no_such_module:Chip\nquits = quitting:Chip\nwired = tests.support.sketches:Wired"
    )
    (tmp_path / "quitting.py").write_text(
        "import shims\nclass Chip(shims.ReferenceShim):\n    def supports(self, cls): raise SystemExit('no driver')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    status, out = shims("chips", "--json")
    found = {chip["label"]: chip for chip in json.loads(out)["chips"]}
    assert status == 1
    assert "no_such_module" in found["absent"]["error"]
    assert "no driver" in found["quits"]["error"]
    assert found["lane"]["answers"]["product"]["kind"] == found["wired"]["answers"]["product"]["kind"] == "kernel"
    assert "quits is broken" in shims("chips")[1]


def test_knobs(shims):
    status, out = shims("chips", "lane", "--knob", "fuse_quant=false")
    assert status == 0
    assert "(1) fuse_quant is off" in out
    assert "knobs belong to one chip" in shims("chips", "--knob", "threads=1")[1]
