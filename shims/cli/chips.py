"""`shims chips`: the table of classes against chips."""

from typing import Annotated

from typer import Argument, Exit, Option

from numerics import ShimsError
from shims.cli import options
from shims.tools.chips import chip_table


def chips(
    names: Annotated[
        list[str] | None, Argument(metavar="[CHIP]...", help="Registered names or module:attribute; by default all.")
    ] = None,
    as_json: options.Json = False,
    markdown: Annotated[bool, Option("--markdown", help="Print the table as Markdown.")] = False,
    knob: options.Knob = None,
    knobs: options.KnobFile = None,
) -> None:
    """Show what each chip answers for each class of op, with its reasons."""
    if as_json and markdown:
        raise ShimsError("--json and --markdown cannot be used together")
    if not knob and knobs is None:
        report = chip_table(names or ())
    elif names and len(names) == 1:
        report = chip_table({names[0]: options.chosen_chip(names[0], knob, knobs)})
    else:
        raise ShimsError("knobs belong to one chip: name it, as in: shims chips lane --knob fuse_quant=false")
    print(report.to_json() if as_json else report.markdown() if markdown else report)
    if not report.ok:
        raise Exit(1)
