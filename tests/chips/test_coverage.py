"""A new class fails the type check of every shipped chip until it answers."""

import ast
import re
import subprocess
import sys

from shims.chips.catalog import SHIPPED, find
from shims.tools.conform.typecheck import SETTINGS
from tests.support.grown import MEMBER, add_a_class, copy_source


def method_at(file, line):
    methods = (node for node in ast.walk(ast.parse(file.read_text("utf-8"))) if isinstance(node, ast.FunctionDef))
    return next(method.name for method in methods if method.lineno <= line <= method.end_lineno)


def test_mypy_names_the_new_member_in_each_supports(tmp_path):
    copy_source(tmp_path)
    add_a_class(tmp_path)
    files = {find(name).cls.__module__.replace(".", "/") + ".py" for name in SHIPPED}
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    output = subprocess.run([sys.executable, "-m", "mypy", *files], cwd=tmp_path, capture_output=True, text=True).stdout
    errors = re.findall(rf'^(.+):(\d+): error: .*"assert_never".*Literal\[ClassId\.{MEMBER}\]', output, re.MULTILINE)
    failed = {(file, method_at(tmp_path / file, int(line))) for file, line in errors}
    assert failed >= {(file, "supports") for file in files}, output
