"""A C function from a shared library, called with arrays that are checked against its prototype."""

import ctypes
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from numerics import ShimsError, unknown

EXAMPLE = "void scale(const float *x, float by, float *out, int64_t n)"
TYPES: dict[str, Any] = {
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "bool": ctypes.c_bool,
    "int": ctypes.c_int,
    "long": ctypes.c_long,
    "size_t": ctypes.c_size_t,
    "int8_t": ctypes.c_int8,
    "uint8_t": ctypes.c_uint8,
    "int16_t": ctypes.c_int16,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
}

_PROTOTYPE = re.compile(r"(void|int) (\w+) ?\((.+)\) ?;?")
_PARAMETER = re.compile(r"(const )?(\w+)(?: ?(\*) ?(?:restrict )?| )(\w+)")


@dataclass(frozen=True)
class _Parameter:
    text: str
    type: Any
    pointer: bool
    constant: bool

    def passed(self, given: object) -> object:
        if not self.pointer:
            exact = self.type not in (ctypes.c_float, ctypes.c_double)
            if not isinstance(given, Integral if exact else Real) or (exact and self.type(given).value != given):
                raise ShimsError(f"`{self.text}` cannot take {given!r:.60}")
            return given
        if given is None:
            return None
        if not isinstance(given, np.ndarray) or given.dtype != np.dtype(self.type):
            raise ShimsError(f"`{self.text}` cannot take {getattr(given, 'dtype', type(given).__name__)}")
        if not given.flags.c_contiguous:
            raise ShimsError(f"`{self.text}` takes a contiguous array")
        if not (self.constant or given.flags.writeable):
            raise ShimsError(f"`{self.text}` is not const, but its array is read-only")
        return given.ctypes.data


def c_function(library: str | os.PathLike[str], prototype: str) -> Callable[..., None]:
    """The function that a C prototype declares. It returns `void`, or an `int` that is 0 on success.

    A pointer takes a contiguous array of its own type, or `None`. The call releases the GIL.
    """
    if (found := _PROTOTYPE.fullmatch(" ".join(str(prototype).split()))) is None:
        raise ShimsError(f"{prototype!r:.80} is not a prototype that returns void or int, such as {EXAMPLE!r}")
    returns, name, listed = found.groups()
    parameters = [_parameter(text.strip()) for text in listed.split(",")]
    try:  # a `Path` drops its "./", and a bare name is looked for only among the system's libraries
        function = ctypes.CDLL(library if isinstance(library, str) else str(Path(library).absolute()))[name]
    except (OSError, AttributeError) as error:
        raise ShimsError(f"cannot load {name}: {error}") from None
    function.restype = ctypes.c_int if returns == "int" else None
    function.argtypes = [ctypes.c_void_p if each.pointer else each.type for each in parameters]

    def call(*arguments: object) -> None:
        if len(arguments) != len(parameters):
            raise ShimsError(f"{name} takes {len(parameters)} arguments ({listed}), not {len(arguments)}")
        if status := function(*(each.passed(given) for each, given in zip(parameters, arguments, strict=True))):
            raise ShimsError(f"{name} returned the status {status}")

    call.__name__ = name
    return call


def _parameter(text: str) -> _Parameter:
    if (found := _PARAMETER.fullmatch(text)) is None:
        raise ShimsError(f"{text!r:.60} is not a C parameter such as 'const float *x' or 'int64_t n'")
    constant, type, pointer, _ = found.groups()
    if type not in TYPES:
        raise ShimsError(unknown("C type", type, TYPES))
    return _Parameter(text, TYPES[type], bool(pointer), bool(constant))
