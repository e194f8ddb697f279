"""Settings written as the Python that builds them."""

import json
from collections.abc import Mapping

from pydantic import BaseModel

from registry.ir import ClassId

WIDTH, INDENT = 100, "    "


def source(value: object, depth: int = 0, lead: str = "") -> str:
    """Fields at their defaults are left out. What does not fit on a line gets a line for each part."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        parts = [(f"{name}=", part) for name, part in value if part != fields[name].default]
        opening, closing = f"{type(value).__name__}(", ")"
    elif isinstance(value, Mapping):
        parts = [(f"{_key(key)}: ", part) for key, part in value.items()]
        opening, closing = "{", "}"
    else:
        return lead + _literal(value)
    line = lead + opening + ", ".join(source(part, depth + 1, name) for name, part in parts) + closing
    if "\n" not in line and len(INDENT * depth + line) <= WIDTH:
        return line
    lines = (f"{INDENT * (depth + 1)}{source(part, depth + 1, name)},\n" for name, part in parts)
    return f"{lead}{opening}\n{''.join(lines)}{INDENT * depth}{closing}"


def _key(key: str) -> str:
    return f"ClassId.{ClassId(key).name}" if key in list(ClassId) else _literal(key)


def _literal(value: object) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
    if isinstance(value, float) and 0 < value < 2**-6 and (ratio := value.as_integer_ratio())[0] == 1:
        return f"2**-{ratio[1].bit_length() - 1}"
    return repr(value)
