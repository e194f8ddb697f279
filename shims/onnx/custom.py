"""Custom ops as nodes of an ONNX file: the domain is the namespace, inputs are tensors, and attributes are the rest."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from numerics import ShimsError
from registry.ir import Value
from shims.custom import CustomOp, lookup
from shims.custom.catalog import ops_in

Converter = Callable[[Sequence[Value | None], Mapping[str, object]], Sequence[Value]]


def converter(domain: str, op_type: str) -> Converter | None:
    """`RowSums` in the domain `com.acme` is `com_acme::RowSums`, or else the same but for case and underscores."""
    namespace = re.sub(r"\W", "_", domain)
    if op := lookup(name := f"{namespace}::{op_type}"):
        return partial(_built, op)
    alike = [op for op in ops_in(namespace) if _letters(op.name) == _letters(name)]
    if len(alike) > 1:
        raise ShimsError(f"{op_type} could be {' or '.join(op.name for op in alike)}: give one of them its very name")
    return partial(_built, alike[0]) if alike else None


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def _built(op: CustomOp, inputs: Sequence[Value | None], attributes: Mapping[str, object]) -> Sequence[Value]:
    tensors = [each.name for each in op.schema.parameters if each.is_tensor]
    if len(inputs) > len(tensors):
        raise ShimsError(f"{op.schema} takes {len(tensors)} inputs, not {len(inputs)}")
    flags = {each.name for each in op.schema.parameters if each.kind == "bool"}  # ONNX writes them as integers
    named = {name: bool(value) if name in flags and value in (0, 1) else value for name, value in attributes.items()}
    given = dict(zip(tensors, [*inputs, *[None] * len(tensors)], strict=False))
    return op.build(op.schema.bind((), named | given)).results
