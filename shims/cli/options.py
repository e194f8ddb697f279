"""The arguments and options that commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeAlias

from typer import Argument, Option

from numerics.errors import ShimsError
from shims.chips import catalog, knobs
from shims.planner.split import with_fallback
from shims.protocol import Shim

DEFAULT_CHIP = "lane"

Source: TypeAlias = Annotated[
    str,
    Argument(metavar="MODEL", help="A hub id, folder, config.json, .gguf, .onnx or .pt2 file, or module:function."),
]
Chip: TypeAlias = Annotated[str, Option("--chip", metavar="CHIP", help="A registered name, or module:attribute.")]
Knob: TypeAlias = Annotated[
    list[str] | None, Option("--knob", metavar="NAME=VALUE", help="Set a knob, overriding --knobs. Repeatable.")
]
KnobFile: TypeAlias = Annotated[Path | None, Option("--knobs", metavar="FILE", help="Knobs, in TOML or JSON.")]
Hold: TypeAlias = Annotated[
    list[str] | None, Option("--hold", metavar="RULE", help="Keep a rule from firing. Repeatable.")
]
Fallback: TypeAlias = Annotated[
    str | None, Option("--fallback", metavar="CHIP", help="A second chip, for what the first cannot run.")
]
FallbackKnob: TypeAlias = Annotated[
    list[str] | None, Option("--fallback-knob", metavar="NAME=VALUE", help="Set a knob of the fallback. Repeatable.")
]
Pin: TypeAlias = Annotated[
    list[str] | None,
    Option("--pin", metavar="OP=PLACE", help="Put a CLASS or a named op on the `chip` or the `fallback`. Repeatable."),
]
Weights: TypeAlias = Annotated[
    str | None,
    Option(
        "--weights",
        metavar="FORMAT",
        help="Store the matrices as q8_0, q4_0, f16, bf16 or f32. A config alone takes any format.",
    ),
]
RowCount: TypeAlias = Annotated[int | None, Option("--rows", metavar="N", help="The number of rows in one run.")]
Context: TypeAlias = Annotated[
    int | None,
    Option("--context", metavar="N", help="Tokens that the cache holds: by default 2048, or the model's maximum."),
]
Shape: TypeAlias = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME=SIZE", help="Bind an ONNX dimension, or an input as in x=1x3x224x224. Repeatable."),
]
Inputs: TypeAlias = Annotated[
    Path | None, Option("--inputs", metavar="FILE", help="A graph's inputs as .npz, which also bind its shapes.")
]
Seed: TypeAlias = Annotated[int | None, Option("--seed", metavar="N", help="Seed for all that is random.")]
Json: TypeAlias = Annotated[bool, Option("--json", help="Print versioned JSON instead of text.")]
Baseline: TypeAlias = Annotated[
    Path | None,
    Option("--baseline", metavar="FILE", help="Fail only on what is worse than in this file. Written if missing."),
]
UpdateBaseline: TypeAlias = Annotated[bool, Option("--update-baseline", help="Write the baseline anew.")]
Html: TypeAlias = Annotated[Path | None, Option("--html", metavar="FILE", help="Also write one offline web page.")]


def chosen_chip(chip: str, knob: Sequence[str] | None, file: Path | None) -> Shim:
    """The chip that `--chip`, `--knob` and `--knobs` describe."""
    return catalog.find(chip).build(knobs.settings(file, knob or ()))


def backed(shim: Shim, fallback: str | None, knob: Sequence[str] | None, pin: Sequence[str] | None) -> Shim:
    """The chip, with what `--fallback`, `--fallback-knob` and `--pin` describe."""
    if fallback is None and (knob or pin):
        raise ShimsError(f"{'--pin' if pin else '--fallback-knob'} needs --fallback CHIP")
    pins = {}
    for word in pin or ():
        subject, equals, place = word.rpartition("=")
        if not equals:
            raise ShimsError(f"--pin takes OP=chip or OP=fallback, as in --pin SOFTMAX=fallback, not {word!r}")
        pins[subject.strip()] = place.strip().lower()
    return with_fallback(shim, None if fallback is None else chosen_chip(fallback, knob, None), pins)
