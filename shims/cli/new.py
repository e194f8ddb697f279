"""`shims new`: start a chip of one's own."""

from typing import Annotated

from typer import Argument

from shims.cli import options
from shims.report import Report
from shims.tools import new as scaffolding


class NewReport(Report):
    name: str
    module: str
    folder: str
    files: list[str]


def new(
    name: Annotated[str, Argument(metavar="NAME", help="The chip's name, such as my-chip.")],
    as_json: options.Json = False,
) -> None:
    """Write an installable package in ./NAME: a working chip, one kernel, and tests."""
    made = scaffolding.new(name)
    files = [file.as_posix() for file in made.files]
    if as_json:
        print(NewReport(name=made.name, module=made.module, folder=str(made.folder), files=files).to_json())
        return
    print(f"wrote {made.folder}/", *files, sep="\n  ")
    print("\nnext", f"cd {made.folder}", 'pip install -e ".[dev]"', f"shims conform {made.name}", sep="\n  ")
