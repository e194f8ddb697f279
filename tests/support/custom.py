"""Custom ops that last no longer than a test."""

import sys
from contextlib import contextmanager

import numpy as np

import shims.tools.conform  # noqa: F401  # it defines an op of its own, which must stay
from shims import GraphBuilder
from shims.custom.catalog import every_op


@contextmanager
def forgetting(*folders):
    """On leaving, ops that were defined inside go, and so do modules that were imported from these folders."""
    before, path = set(every_op()), list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = path
        for op in set(every_op()) - before:
            op.remove()
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
            if isinstance(file, str) and file.startswith(tuple(map(str, folders))):
                del sys.modules[name]


def graph_of(op, *arguments):
    """The op alone, with an input for each array; and those inputs."""
    b, arrays = GraphBuilder(), {f"x{n}": x for n, x in enumerate(arguments) if isinstance(x, np.ndarray)}
    given = [b.input(f"x{n}", x.shape, x.dtype) if f"x{n}" in arrays else x for n, x in enumerate(arguments)]
    results = op(*given)
    return b.build({f"y{n}": y for n, y in enumerate(results if isinstance(results, tuple) else [results])}), arrays
