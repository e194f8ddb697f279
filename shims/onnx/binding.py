"""Gives a model's inputs fixed shapes, from named sizes, whole shapes and arrays."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from onnx import ValueInfoProto

from numerics import Array, DType, unknown, whole
from registry.ir import TensorType, show
from shims.onnx.errors import OnnxError, blaming
from shims.onnx.tensors import check_size, holder_of

Shapes: TypeAlias = Mapping[str, int | Sequence[int] | Array]
"""The size of a named dimension, or the whole shape of an input."""

Declared: TypeAlias = list[int | str | None]


def element_type(info: ValueInfoProto) -> DType:
    kind = info.type.WhichOneof("value")
    if kind != "tensor_type":
        named = (kind or "unknown").removesuffix("_type").replace("_", " ")
        raise OnnxError(f"its type is {named}, and only tensors are supported")
    return holder_of(info.type.tensor_type.elem_type)


def input_types(
    inputs: Sequence[ValueInfoProto], shapes: Shapes, given: Mapping[str, tuple[int, ...]], readers: Mapping[str, str]
) -> dict[str, TensorType]:
    """`given` has the shapes of arrays. `readers` names a node that reads each input, for errors."""
    declared = {info.name: _declared(info) for info in inputs}
    sizes, whole_shapes = _sorted_out(shapes, declared)
    for name, shape in given.items():
        if whole_shapes.setdefault(name, shape) != shape:
            raise OnnxError(f"input {name!r} has the shape {show(shape)}, not {show(whole_shapes[name])}")
    for name, shape in whole_shapes.items():
        dims = declared[name]
        if dims is not None and not _fits(shape, dims, sizes):
            raise OnnxError(f"input {name!r} has the shape {show(shape)}, not {_show(dims, sizes)}")
    for name, shape in whole_shapes.items():
        sizes = {
            dim: size for dim, size in zip(declared[name] or (), shape, strict=False) if isinstance(dim, str)
        } | sizes

    types, unbound = {}, []
    ways: dict[str, str] = {}
    for info in inputs:
        with blaming(f"input {info.name!r}"):
            dtype, dims = element_type(info), declared[info.name]
        found = whole_shapes.get(info.name, [None] if dims is None else [sizes.get(dim, dim) for dim in dims])
        if all(isinstance(size, int) for size in found):
            types[info.name] = TensorType(tuple(size for size in found if isinstance(size, int)), dtype)
            with blaming(f"input {info.name!r}"):
                check_size(types[info.name])
            continue
        reader = f", which {readers[info.name]} reads," if info.name in readers else ""
        unbound.append(f"input {info.name!r}{reader} has the shape {_show(dims, sizes)}")
        ways |= {info.name: "AxB"} if None in found else {dim: "N" for dim in found if isinstance(dim, str)}
    if unbound:
        options = " ".join(f"--shape {name}={form}" for name, form in ways.items())
        raise OnnxError(f"some dimensions are unbound: {'; '.join(unbound)}. Bind them with shapes= or {options}")
    return types


def open_shapes(inputs: Sequence[ValueInfoProto], shapes: Shapes) -> dict[str, list[int | None]]:
    """The shape of each input whose rank is known, with `None` for a size that the file and `shapes` leave open."""
    declared = {info.name: _declared(info) for info in inputs}
    sizes, whole_shapes = _sorted_out(shapes, declared)
    known = {name: whole_shapes.get(name, dims) for name, dims in declared.items()}
    return {
        name: [dim if isinstance(dim, int) else sizes.get(dim) for dim in dims]
        for name, dims in known.items()
        if dims is not None
    }


def _declared(info: ValueInfoProto) -> Declared | None:
    """A size, a name or `None` for each axis; `None` if the rank is open. Some exporters write -1 or ? for open."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param.strip("?") or None
        for dim in info.type.tensor_type.shape.dim
    ]


def _sorted_out(
    shapes: Shapes, declared: Mapping[str, Declared | None]
) -> tuple[dict[int | str | None, int], dict[str, tuple[int, ...]]]:
    names = dict.fromkeys(dim for dims in declared.values() for dim in dims or () if isinstance(dim, str))
    sizes: dict[int | str | None, int] = {}
    whole_shapes = {}
    for name, value in shapes.items():
        given = value.tolist() if isinstance(value, np.ndarray) else value
        if name in names and not isinstance(given, Sequence):
            sizes[name] = whole(f"the size of {name!r}", given, least=0)
        elif name in declared:
            listed = given if isinstance(given, Sequence) else [given]
            whole_shapes[name] = tuple(whole(f"each size of {name!r}", size, least=0) for size in listed)
        elif name in names:
            raise OnnxError(f"{name!r} is a dimension, and takes one size, not {given!r}")
        else:
            raise OnnxError(unknown("dimension or input", name, [*names, *declared]))
    return sizes, whole_shapes


def _fits(shape: Sequence[int], dims: Declared, sizes: Mapping[int | str | None, int]) -> bool:
    """Inputs may disagree on a name that was not bound by hand, since exporters reuse names carelessly."""
    wanted = [sizes.get(dim, dim) for dim in dims]
    return len(shape) == len(dims) and all(
        size == dim for size, dim in zip(shape, wanted, strict=True) if isinstance(dim, int)
    )


def _show(dims: Declared | None, sizes: Mapping[int | str | None, int]) -> str:
    return (
        "[...]" if dims is None else f"[{', '.join('?' if dim is None else str(sizes.get(dim, dim)) for dim in dims)}]"
    )
