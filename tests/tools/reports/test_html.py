import os
import shutil
import subprocess
from html.parser import HTMLParser
from typing import NamedTuple

import pytest

from shims import ClassId, GraphBuilder, ShimsError, check, plan, why, write_html
from shims.tools.why import surveyed_plans
from tests.support.sketches import Faulty, ProductLink, Sketch, Wired, layers

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --enable-logging=stderr --dump-dom"
)
MARKUP = "</title></text></svg></script><marquee id='a'>\"&amp;{{ 7*7 }}<!--"

in_a_browser = pytest.mark.skipif(not BROWSER, reason="needs chromium on PATH")


class Element(NamedTuple):
    tag: str
    attributes: dict
    text: list


class Document(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append(Element(tag, dict(attrs), []))
        self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        while self._open.pop().tag != tag:
            pass

    def handle_data(self, data):
        for element in self._open:
            element.text.append(data)

    def find(self, tag, *classes):
        mine = (each for each in self.elements if each.tag == tag)
        return [each for each in mine if set(classes) <= set(each.attributes.get("class", "").split())]


def rendered(page, query=""):
    """The page as the browser holds it once its script has run."""
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    command = [BROWSER, *FLAGS.split(), *as_root, f"--user-data-dir={page.parent / 'profile'}", page.as_uri() + query]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert ":CONSOLE" not in done.stderr
    return Document(done.stdout)


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.html"


@pytest.mark.parametrize(
    ("words", "plots"),
    [
        (["plan"], {"Bytes moved"}),
        (["why", "--measure"], {"Bytes moved", "Error against bound", "Time"}),
        (["check"], {"Error against bound"}),
        (["profile", "--runs", 1], {"Time"}),
    ],
)
def test_each_command_writes_a_page_that_stands_alone(shims, page, words, plots):
    shims(*words, "@layers", "--chip", "tests.tools.reports.test_profile:Declaring", "--html", page)
    document = Document(page.read_text("utf-8"))
    assert plots | {"Ops of layers.1", "Decisions"} <= {"".join(each.text) for each in document.find("h3")}
    links = [value for each in document.elements for name, value in each.attributes.items() if name in ("src", "href")]
    assert all(link.startswith("#") for link in links)
    assert "://" not in page.read_text("utf-8")


def test_ops_are_coloured_by_placement_and_fusion(page):
    def limit(op):
        return op.type.shape[-1] == 64 and "too wide" if op.cls is ClassId.PRODUCT else None

    chip = Sketch([ClassId.RMS_NORM, ClassId.ADD_NORM], limit=limit, link=ProductLink())
    write_html(page, surveyed_plans(layers(), chip), why(layers(), chip))
    document = Document(page.read_text("utf-8"))
    boxes = [each.attributes["class"] for each in document.find("g", "box")]
    assert boxes == ["box emulated", "box refused", "box kernel", "box emulated"]
    assert ["".join(each.text) for each in document.find("text", "parts")] == ["add + rms_norm"]
    assert len(document.find("path", "edge")) == 4


def test_broken_launches_lie_above_the_diagonal_and_no_others(page):
    write_html(page, {}, check(layers(), Faulty()))
    dots = Document(page.read_text("utf-8")).find("circle")
    above = [float(dot.attributes["cx"]) / 520 + float(dot.attributes["cy"]) / 400 < 0.999 for dot in dots]
    assert above == [dot.attributes["class"] == "broken" for dot in dots]
    assert 0 < sum(above) < len(dots)


def test_a_graph_with_no_ops(page):
    b = GraphBuilder()
    write_html(page, {"main": plan(b.build({"y": b.input("x", (2,))}), Sketch())})
    assert not Document(page.read_text("utf-8")).find("g", "box")


def test_a_file_that_cannot_be_written(shims, tmp_path):
    status, out = shims("plan", "@layers", "--chip", "@Wired", "--html", tmp_path / "missing" / "page.html")
    assert status == 1
    assert out.startswith("error: cannot write")


@in_a_browser
def test_searching(page):
    write_html(page, {"main": plan(layers(), Wired())})
    document = rendered(page, "?q=FIRED+add_norm")
    _, *rows = document.find("tr")
    (shown,) = (row for row in rows if "hidden" not in row.attributes)
    assert "fired" in shown.text
    assert ["".join(each.text) for each in document.elements if each.attributes.get("id") == "found"] == [
        f"1 of {len(rows)} rows"
    ]
    assert len(document.find("g", "dim")) == len(document.find("g", "box")) > 0


@in_a_browser
def test_names_stay_text(page):
    graph, chip = layers(f"{MARKUP}\0\ud800"), Faulty()
    chip.name = lambda: MARKUP
    write_html(page, {MARKUP: plan(graph, chip)}, check(layers(MARKUP), chip, name=MARKUP))
    document = rendered(page)
    assert not document.find("marquee")
    assert len(document.find("script")) == 1
    for holder in "h1", "h2", "dd", "td", "circle", "g":
        assert any(MARKUP in "".join(each.text) for each in document.find(holder)), holder


def test_swapped_arguments_are_named(tmp_path):
    with pytest.raises(ShimsError, match=r"takes a path, then plans by name.*not \(dict, PosixPath\)"):
        write_html({}, tmp_path / "page.html")
