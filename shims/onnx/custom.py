"""Custom ops as nodes of an ONNX file: the domain is the namespace, inputs are tensors, and attributes are the rest."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from numerics.errors import ShimsError
from registry.node import Value
from shims.custom import CustomOp, lookup

Converter = Callable[[Sequence[Value | None], Mapping[str, object]], Sequence[Value]]


def converter(domain: str, op_type: str) -> Converter | None:
    """`RowSums` in the domain `com.acme` is `com_acme::RowSums`, or else `com_acme::row_sums`."""
    namespace, snake = re.sub(r"\W", "_", domain), re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", op_type).lower()
    op = lookup(f"{namespace}::{op_type}") or lookup(f"{namespace}::{snake}")
    return None if op is None else partial(_built, op)


def _built(op: CustomOp, inputs: Sequence[Value | None], attributes: Mapping[str, object]) -> Sequence[Value]:
    tensors = [each.name for each in op.schema.parameters if each.is_tensor]
    if len(inputs) > len(tensors):
        raise ShimsError(f"{op.schema} takes {len(tensors)} inputs, not {len(inputs)}")
    flags = {each.name for each in op.schema.parameters if each.kind == "bool"}  # ONNX writes them as integers
    named = {name: bool(value) if name in flags and value in (0, 1) else value for name, value in attributes.items()}
    given = dict(zip(tensors, [*inputs, *[None] * len(tensors)], strict=False))
    return op.build(op.schema.bind((), named | given)).results
