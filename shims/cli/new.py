"""`shims new`: start a chip, or custom ops, of one's own."""

from typing import Annotated

from typer import Argument, Option

from shims.cli import options
from shims.report import Report
from shims.tools import new as scaffolding


class NewReport(Report):
    name: str
    module: str
    folder: str
    files: list[str]


def new(
    name: Annotated[str, Argument(metavar="NAME", help="The package's name, such as my-chip.")],
    op: Annotated[bool, Option("--op", help="A package of custom operators, instead of a chip.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write an installable package in ./NAME: a working chip or custom op, one kernel, and tests."""
    made = scaffolding.new(name, op=op)
    files = [file.as_posix() for file in made.files]
    if as_json:
        print(NewReport(name=made.name, module=made.module, folder=str(made.folder), files=files).to_json())
        return
    print(f"wrote {made.folder}/", *files, sep="\n  ")
    test = f"shims conform lane --op {made.module}::soft_cap" if op else f"shims conform {made.name}"
    print("\nnext", f"cd {made.folder}", 'pip install -e ".[dev]"', test, sep="\n  ")
