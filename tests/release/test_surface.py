"""Nothing public in a release has gone or changed."""

import dataclasses
import enum
import typing

import pytest
import typer

import shims
from tests.release import surface
from tests.release.project import RELEASES


def broken(part, release=RELEASES[0]):
    return surface.breaks((release / "surface" / f"{part}.txt").read_text("utf-8"), surface.PARTS[part]())


@pytest.mark.parametrize("part", surface.PARTS)
def test_the_released_surface_is_whole(release, part):
    if part in ("onnx", "torch"):
        pytest.importorskip(part)
    found = broken(part, release)
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a, b=1, d=0, *, c=2)", True),
        ("(a, b=1, *, d=0, c=2, **rest)", True),
        ("(a=0, b=1, c=2)", True),
        ("(x, b=1, *, c=2)", False),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(b=1, a=0, *, c=2)", False),
        ("(a, b=3, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, b=1)", False),
        ("(a, b=1, *, c=2, d)", False),
    ],
)
def test_a_signature_may_only_grow(new, allowed):
    assert surface.takes_the_same_calls("(a, b=1, *, c=2)", new) is allowed


def test_gathered_arguments_must_still_be_gathered():
    assert surface.takes_the_same_calls("(a, /, *rest, **more)", "(x, /, *others, key=0, **more)")
    assert not surface.takes_the_same_calls("(*rest)", "(first=0, *rest)")
    assert not surface.takes_the_same_calls("(**more)", "()")


class Seventh(shims.Shim, typing.Protocol):
    __module__ = "shims"

    def seventh(self): ...


@dataclasses.dataclass
class Reordered:
    __module__ = "shims"

    nbytes: int
    name: str


@pytest.mark.parametrize(
    ("owner", "name", "new", "message"),
    [
        (shims, "__all__", [name for name in shims.__all__ if name != "Site"], "shims.Site is gone"),
        (shims, "load", lambda path, weights=None: 0, "shims.load call: was (source, weights=None)"),
        (shims, "load", lambda source, weights="f32": 0, "is (source, weights='f32')"),
        (shims, "Region", Reordered, "shims.Region match: was name nbytes, is nbytes name"),
        (shims, "Shim", Seventh, "shims.Shim protocol: was"),
        (shims, "Kept", enum.StrEnum("Kept", "EXACT F32 F16 BF16", module="shims"), "members: lost E4M3=e4m3"),
        (shims, "ONE_WORD", shims.TWO_WORDS, "shims.ONE_WORD value"),
        (shims.ops, "Recurrent", shims.ops.CausalConv | shims.ops.Add, "shims.ops.Recurrent union: lost GatedDelta"),
        (shims.Plan, "run", lambda self, feed: 0, "shims.Plan.run call"),
        (shims.Plan, "explain", property(lambda self: ""), "shims.Plan attributes: lost explain()"),
    ],
    ids=["name", "parameter", "default", "order", "protocol", "enum", "constant", "union", "method", "property"],
)
def test_a_change_is_caught(monkeypatch, owner, name, new, message):
    monkeypatch.setattr(owner, name, new)
    assert message in "\n".join(broken("core"))


def test_additions_pass(monkeypatch):
    monkeypatch.setattr(shims, "__all__", [*shims.__all__, "more"])
    monkeypatch.setattr(shims, "more", 1, raising=False)
    monkeypatch.setattr(shims, "load", lambda source, weights=None, more=0: 0)
    monkeypatch.setattr(shims.Plan, "explain", lambda self, *, fold=True: "")
    monkeypatch.setattr(shims.ops, "Recurrent", shims.ops.Recurrent | shims.ops.Add)
    assert broken("core") == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda option: option.opts.remove("-n"), "shims:run:-n is gone"),
        (lambda option: setattr(option, "default", 7), "shims:run:--max-tokens option: was"),
        (lambda option: setattr(option, "required", True), "shims:run requires"),
    ],
    ids=["dropped", "default", "required"],
)
def test_a_changed_flag_is_caught(monkeypatch, change, message):
    original = typer.main.get_command

    def get_command(app):
        command = original(app)
        change(next(option for option in command.commands["run"].params if "-n" in option.opts))
        return command

    monkeypatch.setattr("typer.main.get_command", get_command)
    assert message in "\n".join(broken("commands"))
