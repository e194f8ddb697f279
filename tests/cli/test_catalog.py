"""Choosing a chip, and setting its knobs."""

import re
from pathlib import Path

import pytest

from shims import Knobs, LaneShim, ReferenceShim, ShimsError, TensorCoreShim
from shims.chips import catalog, knobs

TOML = '# for the board\nversion = 1\nwidth = 16\nlabel = "é"\n'
JSON = '{\n  "version": 1,\n  "width": 16,\n  "label": "é"\n}\n'


@pytest.fixture
def install(project, monkeypatch):
    """Installs a package that registers chips."""

    def installed(package, *entries):
        info = project / "site" / f"{package}-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text("\n".join(["[shims.chips]", *entries]))
        monkeypatch.syspath_prepend(project / "site")
        monkeypatch.syspath_prepend(project)

    return installed


def dials(file=None, *words):
    return catalog.find("mine:Dialled").build(knobs.settings(file and Path(file), words)).dials


def test_the_shipped_chips():
    lane, reference = catalog.find("lane"), catalog.find("reference")
    assert (lane.cls, lane.knobs, reference.cls, reference.knobs) == (LaneShim, Knobs, ReferenceShim, None)
    assert lane.build({"activations": "dequant"}).name() == LaneShim(Knobs(activations="dequant")).name()
    with pytest.raises(ShimsError, match=r"unknown knob 'threads'\. Valid: none"):
        reference.build({"threads": 1})


def test_an_installed_chip_keeps_a_name_that_was_shipped_later(install):
    assert catalog.find("tensor-core").cls is TensorCoreShim
    later = [name for name in catalog.SHIPPED if name not in catalog.RESERVED]
    install("mine", *(f"{name} = mine:Dialled" for name in catalog.SHIPPED))
    assert [name for name in catalog.SHIPPED if catalog.find(name).cls.__name__ == "Dialled"] == later
    assert catalog.find("shims:TensorCoreShim").cls is TensorCoreShim


def test_a_broken_plug_in_harms_only_itself(install, project):
    (project / "faulty.py").write_text("raise SystemExit('no driver')")
    install("one", "dialled = mine:Dialled", "faulty = faulty:Chip", "lane = faulty:Chip", "twin = mine:Dialled")
    install("two", "twin = mine:Unplugged")
    assert catalog.find("lane").cls is LaneShim
    assert catalog.find("dialled").build({"width": 16}).dials.width == 16
    broken = r"^the plug-in faulty = faulty:Chip is broken: SystemExit: no driver \(.*line 1"
    with pytest.raises(ShimsError, match=broken):
        catalog.find("faulty")
    with pytest.raises(ShimsError, match="mine:Dialled and mine:Unplugged are registered under the same name"):
        catalog.find("twin")
    with pytest.raises(ShimsError, match=r"Valid: lane, reference, .*dialled"):
        catalog.find("other")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine:doubled", "not a class"),
        ("mine:Dials", "not a chip: it lacks name, supports"),
        ("mine:Untyped", "'dials', must be annotated with a pydantic model"),
        ("mine:Unplugged", "OSError: no board"),
        ("mine:", "not of the form module:attribute"),
    ],
)
def test_what_is_no_chip(project, name, message):
    with pytest.raises(ShimsError, match=message):
        catalog.find(name).build()


def test_words_take_their_knobs_types(project):
    chosen = dials(None, "width=8", "Width = 16", "mode=EXACT", "label=007=A", "fuse-all=False", "depth=none")
    assert chosen.model_dump() == {"width": 16, "mode": "exact", "label": "007=A", "fuse_all": False, "depth": None}


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("width", "name=value"),
        ("=8", "name=value"),
        ("width=12", "cannot be '12': Input should be 8 or 16"),
        ("depth=", "depth cannot be ''"),
        ("wdith=8", "Valid: width, mode, label, fuse_all, depth"),
    ],
)
def test_a_bad_word(project, word, message):
    with pytest.raises(ShimsError, match=message):
        dials(None, word)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(project, encoding, newline):
    for name, text in {"k.toml": TOML, "K.TOML": TOML, "k.toml.txt": TOML, "k.JSON": JSON, "k": JSON}.items():
        (project / name).write_text(text, encoding, newline=newline)
        assert dials(name, "mode=exact").model_dump(exclude_unset=True) == {"width": 16, "label": "é", "mode": "exact"}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("k.toml", b"width = 8\nwidth = 16", "k.toml: 'width' is set twice"),
        ("k.toml", b"width = 8\nWIDTH = 16", "'width' is set twice"),
        ("k.json", b'{"width": 8, "width": 16}', "k.json: 'width' is set twice"),
        ("k.toml", b"version = 2", "only version 1"),
        ("k.toml", b"width = 8\nmode = exact", "line 2, column 8): 'mode = exact'"),
        ("k.toml", b'label = "\xe9"', "Save it as UTF-8"),
        ("k.toml", b"#" * (1 << 20) + b"\n", "over the limit"),
        ("k.toml", b"[knobs]\nwidth = 8", "unknown knob 'knobs'"),
        ("k.json", b"", "not valid JSON"),
        ("k.json", b"[" * 100_000, "not valid JSON"),
        ("k.json", b"[8]", "not a list"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_file(project, name, data, message):
    (project / name).write_bytes(data)
    with pytest.raises(ShimsError, match=re.escape(message)):
        dials(name)
