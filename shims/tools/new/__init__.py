"""`shims new`: an installable package with a working chip or custom op in it, to be changed into someone's own."""

import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from string import Template

from numerics import ShimsError
from shims.tools.new.names import check_free, check_namespace, module_name

TEMPLATE = Path(__file__).with_name("template")
OP_TEMPLATE = Path(__file__).with_name("op_template")
"""Each file is its own name plus `.in`, and may say `$name` and `$module`."""


@dataclass(frozen=True)
class Scaffold:
    name: str
    """What `--chip` takes once a chip's package is installed."""
    module: str
    """Also the namespace of a package of ops."""
    folder: Path
    files: tuple[Path, ...]
    """Relative to the folder."""


def new(name: str, parent: str | PathLike[str] = ".", *, op: bool = False) -> Scaffold:
    """Write a chip's package, or with `op` one of custom ops, in `parent/name`, which must be absent or empty.

    It appears whole or not at all.
    """
    module, folder = module_name(name, "package of ops" if op else "chip"), Path(parent) / name
    draft = folder.with_name(f".{secrets.token_hex(8)}.part")
    try:
        if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
            raise ShimsError(f"{folder} already exists, and nothing is overwritten. Move it, or choose another name.")
        (check_namespace if op else check_free)(name, folder)
        files = dict(_rendered(OP_TEMPLATE if op else TEMPLATE, name, module))
        draft.mkdir()
        for path, text in files.items():
            (draft / path).parent.mkdir(exist_ok=True)
            (draft / path).write_text(text, "utf-8")
        draft.rename(folder)  # this fails if the folder has gained a file meanwhile
    except OSError as error:
        raise ShimsError(f"cannot write {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Scaffold(name, module, folder, tuple(files))


def _rendered(template: Path, name: str, module: str) -> Iterator[tuple[Path, str]]:
    renamed = {"package": module, "gitignore": ".gitignore"}
    for source in sorted(template.rglob("*.in")):
        path = Path(*(renamed.get(part, part) for part in source.relative_to(template).with_suffix("").parts))
        yield path, Template(source.read_text("utf-8")).substitute(name=name, module=module)
