"""Torch traces a graph's writes to its inputs for how they overlap at the first call, and never looks again."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import compute_overlapping_tensors

from shims.torch.tensors import Unsupported, storage_of


def guarded(run: Callable[..., Any], examples: Sequence[Any], written: Collection[int]) -> Callable[..., Any]:
    """`run`, for the calls in which the inputs at the places `written` overlap others just as the examples do."""
    tensors = [place for place, x in enumerate(examples) if type(x) in (Tensor, torch.nn.Parameter)]

    def overlaps(args: Sequence[Any]) -> set[tuple[int, ...]]:
        storages = list(map(storage_of, map(args.__getitem__, tensors)))
        if len(set(storages)) == len(storages):
            return set()
        sharing: dict[int, list[int]] = {}
        for place, storage in zip(tensors, storages, strict=True):
            sharing.setdefault(storage, []).append(place)
        pairs = ((a, b) for places in sharing.values() for a in places if a in written for b in places if a != b)
        return {(a, b, args[a].storage_offset(), args[b].storage_offset()) for a, b in pairs if _meet(args[a], args[b])}

    traced = overlaps(examples)

    def call(*args: Any) -> Any:
        if overlaps(args) != traced:
            raise Unsupported(
                "the graph writes to an input, and its inputs overlap in another way than when torch traced it: "
                "clone them, or call torch.compiler.reset() to trace it again"
            )
        return run(*args)

    return call


def _meet(a: Tensor, b: Tensor) -> bool:
    """For two views of one storage. Torch's test counts in elements."""
    return a.itemsize != b.itemsize or bool(compute_overlapping_tensors([a, b], symbolic=False))
