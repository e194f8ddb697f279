"""The arguments and options that commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeAlias

from typer import Argument, Option

from shims.chips import catalog, knobs
from shims.protocol import Shim

DEFAULT_CHIP = "lane"

Source: TypeAlias = Annotated[
    str, Argument(metavar="MODEL", help="A hub id, a folder, a GGUF file, or module:function returning a graph.")
]
Chip: TypeAlias = Annotated[str, Option("--chip", metavar="CHIP", help="A registered name, or module:attribute.")]
Knob: TypeAlias = Annotated[
    list[str] | None, Option("--knob", metavar="NAME=VALUE", help="Set a knob, overriding --knobs. Repeatable.")
]
KnobFile: TypeAlias = Annotated[Path | None, Option("--knobs", metavar="FILE", help="Knobs, in TOML or JSON.")]
Hold: TypeAlias = Annotated[
    list[str] | None, Option("--hold", metavar="RULE", help="Keep a rule from firing. Repeatable.")
]
Weights: TypeAlias = Annotated[
    str | None,
    Option("--weights", metavar="FORMAT", help="Store the matrices as q8_0, q4_0, f16, bf16 or f32, not as they come."),
]
RowCount: TypeAlias = Annotated[int | None, Option("--rows", metavar="N", help="The number of rows in one run.")]
Context: TypeAlias = Annotated[
    int | None,
    Option("--context", metavar="N", help="Tokens that the cache holds: by default 2048, or the model's maximum."),
]
Seed: TypeAlias = Annotated[int | None, Option("--seed", metavar="N", help="Seed for all that is random.")]
Json: TypeAlias = Annotated[bool, Option("--json", help="Print versioned JSON instead of text.")]
Html: TypeAlias = Annotated[Path | None, Option("--html", metavar="FILE", help="Also write one offline web page.")]


def chosen_chip(chip: str, knob: Sequence[str] | None, file: Path | None) -> Shim:
    """The chip that `--chip`, `--knob` and `--knobs` describe."""
    return catalog.find(chip).build(knobs.settings(file, knob or ()))
