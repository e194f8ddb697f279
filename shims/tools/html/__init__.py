"""Plans and reports as one web page, which needs no network and no other file."""

import os
from base64 import b64encode
from collections.abc import Mapping
from hashlib import sha256
from importlib import resources
from pathlib import Path

from numerics import ShimsError
from numerics.files import replacing
from registry.ir import printable
from shims.planner.plan import Plan
from shims.tools.html import layer, plots
from shims.tools.html.contents import AnyReport, Page, contents

__all__ = ["write_html"]


def write_html(
    path: str | os.PathLike[str], plans: Mapping[str, Plan], report: AnyReport | None = None, *, title: str = ""
) -> None:
    """A layer and the decisions of each plan, with what a report of `why`, `check` or `profile` found about them."""
    if not isinstance(path, str | os.PathLike) or not isinstance(plans, Mapping):
        given = ", ".join(type(each).__name__ for each in (path, plans))
        raise ShimsError(f"write_html takes a path, then plans by name, as in {{'main': plan}}, not ({given})")
    if not isinstance(report, AnyReport | None):
        raise ShimsError(f"write_html takes no {type(report).__name__}. An evaluation has report.write_html(path)")
    write_page(path, contents(plans, report, title or (report.model if report else "plan")))


def write_page(path: str | os.PathLike[str], page: Page) -> None:
    from jinja2 import Environment, StrictUndefined

    environment = Environment(
        autoescape=True, undefined=StrictUndefined, finalize=_plain, trim_blocks=True, lstrip_blocks=True
    )
    script = _asset("search.js")
    text = environment.from_string(_asset("page.html")).render(
        page=page,
        style=_asset("page.css"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        layer=layer,
        side=plots.SIDE,
    )
    with replacing(Path(path)) as file:
        file.write(text.encode())


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def _plain(value: object) -> object:
    """Control characters are spelled out. The template escapes the rest, and no name ever enters the script."""
    return printable(value) if type(value) is str else value
