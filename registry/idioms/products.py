"""Matrix products of any ranks."""

import re
from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from registry.idioms.reductions import reduce_sum
from registry.idioms.shapes import (
    broadcast_to,
    common_shape,
    dims,
    flatten,
    rank_of,
    reshape,
    sliced,
    squeeze,
    transpose,
    unsqueeze,
)
from registry.ir import GraphError, Value
from registry.ops import Linear, MatMul


def matmul(a: Value, b: Value) -> Value:
    """As NumPy's. Integers wrap around, and every term is formed: `int_matmul` is the one for large 8-bit products."""
    if not (rank_of(a) and rank_of(b)) or dims(a)[-1] != dims(b)[-2:][0]:
        raise GraphError(f"cannot multiply {a.type} by {b.type}: the inner sizes must be equal")
    if rank_of(b) == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if rank_of(a) == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2)
    return MatMul(a, b) if a.type.dtype.is_float else reduce_sum(unsqueeze(a, -1) * unsqueeze(b, -3), -2)


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """x[..., k] by weight[n, k], transposed."""
    product = Linear(x, weight) if x.type.dtype.is_float and rank_of(weight) == 2 else matmul(x, transpose(weight))
    return product if bias is None else product + bias


class _Term(NamedTuple):
    value: Value
    labels: list[str]

    def ordered(self, labels: Sequence[str]) -> Value:
        return transpose(self.value, [self.labels.index(label) for label in labels])

    def keeping(self, wanted: Sequence[str]) -> "_Term":
        """Summed over its other labels."""
        summed = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        return _Term(reduce_sum(self.value, summed), [label for label in self.labels if label in wanted])


def einsum(equation: str, *operands: Value) -> Value:
    """As NumPy's. The operands are contracted from left to right."""
    inputs, output = _parsed(equation.replace(" ", ""), operands)
    terms = [_diagonal(_Term(*pair)) for pair in zip(operands, inputs, strict=True)]
    sizes: dict[str, int] = {}
    for value, labels in terms:
        for label, size in zip(labels, dims(value), strict=True):
            (sizes[label],) = common_shape([sizes.get(label, 1)], [size])
    left, *rest = (_Term(broadcast_to(value, [sizes[label] for label in labels]), labels) for value, labels in terms)
    for number, right in enumerate(rest, 1):
        later = [*output, *(label for term in rest[number:] for label in term.labels)]
        left = _contracted(left.keeping(later + right.labels), right.keeping(later + left.labels), later, sizes)
    return left.keeping(output).ordered(output)


def _parsed(equation: str, operands: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes and of the result's. Those under an ellipsis are numbered from the last."""

    def labelled(term: str, hidden: int) -> list[str]:
        if not re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", term):
            raise GraphError(f"einsum {equation!r}: {term!r} is not letters with at most one ellipsis")
        before, ellipsis, after = term.partition("...")
        return [*before, *(map(str, reversed(range(hidden))) if ellipsis else ()), *after]

    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    inputs = [labelled(term, rank_of(x) - len(term) + 3) for term, x in zip(terms, operands, strict=False)]
    if len(terms) != len(operands) or list(map(len, inputs)) != list(map(rank_of, operands)):
        raise GraphError(f"einsum {equation!r} does not fit {', '.join(str(x.type) for x in operands)}")
    counts = Counter(label for labels in inputs for label in labels)
    once = "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = labelled(right if arrow else f"...{once}", sum(map(str.isdigit, counts)))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise GraphError(f"einsum {equation!r}: each letter of the result must come once, and from an operand")
    return inputs, output


def _diagonal(term: _Term) -> _Term:
    """With each label once."""
    while twice := [label for label, count in Counter(term.labels).items() if count > 1]:
        pair = [axis for axis, label in enumerate(term.labels) if label == twice[0]][:2]
        others = [axis for axis in range(len(term.labels)) if axis not in pair]
        square = transpose(term.value, others + pair)
        size, other = dims(square)[-2:]
        if size != other:
            raise GraphError(f"einsum: {twice[0]!r} names axes of sizes {size} and {other}")
        term = _Term(sliced(flatten(square, -2), -1, step=size + 1), [term.labels[axis] for axis in others] + twice[:1])
    return term


def _contracted(left: _Term, right: _Term, later: Sequence[str], sizes: dict[str, int]) -> _Term:
    both = [label for label in left.labels if label in right.labels]
    batch, inner = [label for label in both if label in later], [label for label in both if label not in later]
    rows, columns = ([label for label in term.labels if label not in both] for term in (left, right))

    def matrices(term: _Term, *axes: list[str]) -> Value:
        shape = [sizes[label] for label in batch] + [prod(sizes[label] for label in labels) for labels in axes]
        return reshape(term.ordered(batch + axes[0] + axes[1]), shape)

    a, b = matrices(left, rows, inner), matrices(right, inner, columns)
    labels = batch + rows + columns
    return _Term(reshape(matmul(a, b) if inner else a * b, [sizes[label] for label in labels]), labels)
