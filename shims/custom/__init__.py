"""Operators that users define once, for graphs, ONNX files and torch alike."""

import os
from pathlib import Path

from shims.custom.catalog import find_op, lookup
from shims.custom.native import c_function
from shims.custom.op import CustomOp
from shims.importing import is_reference, module_of

__all__ = ["CustomOp", "c_function", "define_ops", "find_op", "load_ops", "lookup"]


def load_ops(path: str | os.PathLike[str]) -> dict[str, CustomOp]:
    """Define the ops of a YAML file, all or none, and give them by name. It imports the Python files that it names."""
    from shims.custom.structured import defined  # and with it the YAML parser

    return defined(Path(path))


def define_ops(source: str) -> None:
    """From a YAML file, a Python file or a module."""
    if source.endswith(".py") or (is_reference(f"{source}:op") and not source.lower().endswith((".yaml", ".yml"))):
        module_of(source)
    else:
        load_ops(source)
