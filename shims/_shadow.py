"""`numerics` and `registry` are common names. If someone else's module has taken one, say so."""

import sys
from importlib.util import find_spec
from pathlib import Path

for _name in ("numerics", "registry"):
    _ours = Path(__file__).resolve().parent.parent / _name / "__init__.py"
    _found = getattr(sys.modules[_name], "__file__", None) if _name in sys.modules else None
    if _name not in sys.modules and (_spec := find_spec(_name)):
        _found = _spec.origin
    if _found is None or Path(_found).resolve() != _ours:
        raise ImportError(
            f"chip-shims needs its own package {_name!r}, at {_ours.parent}, but {_found or 'another module'}"
            " shadows it. Rename that module, or take its folder off sys.path."
        )
