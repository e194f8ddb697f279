"""A page of the docs, followed as a reader would follow it."""

import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```$", (DOCS / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)


def edit(folder, language, block):
    """A block's first line names its file. Python is the whole file; a diff changes it."""
    heading, *lines = block.splitlines(keepends=True)
    file = folder / heading.removeprefix("# ").strip()
    if language == "python":
        file.write_text("".join(lines), "utf-8")
        return
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    text = file.read_text("utf-8")
    assert text.count(old) == 1, block
    file.write_text(text.replace(old, new), "utf-8")


def shell(folder, line, **variables):
    """What a command prints. It must succeed, unless it says that it fails."""
    script = f'shims() {{ "$PYTHON" -B -m shims "$@"; }}; {line}'
    environment = os.environ | {"PYTHON": sys.executable} | variables
    done = subprocess.run(["sh", "-c", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == int(line.endswith("# fails")), f"{line}\n{done.stdout}{done.stderr}"
    assert "Traceback" not in done.stderr
    return done.stdout


def outline(text):
    """Without what depends on the model: its numbers, their units and plurals, and the widths of columns."""
    return " ".join(re.sub(r"\d[\d.]*(e[-+]\d+)?( [kMG]?B\b)?", "#", text).split()).replace("# values", "# value")
