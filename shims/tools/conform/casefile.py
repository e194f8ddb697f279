"""A case as plain arrays, which go to a worker or into a .npz file.

`case` holds JSON: the version, and the graph as a list of nodes that refer to earlier ones. `input.KEY` holds an
input, `constant.N` the stored bytes of a constant, and `expected.KEY` the meaning of an output.
"""

import json
from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from numerics.dtypes import Array, DType
from numerics.errors import ShimsError
from numerics.formats import WeightFormat
from numerics.quant import QuantFormat
from numerics.tensor import Tensor
from registry import ops
from registry.ir.graph import TensorGraph
from registry.ir.node import Input, Node, Pick
from registry.ir.types import Rows, TensorType, as_shape
from shims.arrays import read_arrays, write_arrays
from shims.custom import find_op
from shims.planner.run.feed import InputChecker, converted
from shims.tools.conform.case import PARTS, Case

VERSION = 1

_NODES = {
    kind.mnemonic: kind for kind in (*vars(ops).values(), Pick) if isinstance(kind, type) and issubclass(kind, Node)
    if kind is not Node
}  # fmt: skip


def save(path: Path, case: Case, expected: Mapping[str, Array]) -> None:
    write_arrays(path, encode(case) | {f"expected.{key}": array for key, array in expected.items()})


def load(path: Path) -> Case:
    arrays = read_arrays(path)
    try:
        return decode(arrays)
    except ShimsError as error:
        raise ShimsError(f"{path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ShimsError(f"{path}: not a case that shims conform saved ({type(error).__name__}: {error})") from None


def encode(case: Case) -> dict[str, Array]:
    arrays = {f"input.{key}": array for key, array in case.inputs.items()}
    graph = _encoded(case.graph, {}, arrays)
    head = {"version": VERSION, "part": case.part, "note": case.note, "rows": case.rows, "graph": graph}
    return {"case": np.frombuffer(json.dumps(head).encode(), np.uint8), **arrays}


def decode(arrays: Mapping[str, Array]) -> Case:
    head = json.loads(arrays["case"].tobytes())
    if head["version"] != VERSION:
        raise ShimsError(f"this is a case of version {head['version']!r}; we read version {VERSION}")
    graph, part, rows = _decoded(head["graph"], [], arrays), PARTS[PARTS.index(head["part"])], int(head["rows"])
    graph.check()
    if graph.states or not graph.ops or part == "coverage":
        raise ValueError("a case has some ops and no state")
    inputs = {x.key: converted(x.key, arrays[f"input.{x.key}"], x.type.dtype) for x in graph.inputs}
    feed = InputChecker(TensorGraph(graph.inputs, {}))(inputs)  # with no ops, so that indices may be out of range
    if graph.rows and feed.rows != rows:
        raise ValueError(f"its inputs have {feed.rows} rows, not {rows}")
    return Case(part, str(head["note"]), graph, inputs, rows)


def _encoded(held: object, numbers: Mapping[Node, int], arrays: dict[str, Array]) -> object:
    def each(*items: object) -> list[object]:
        return [_encoded(item, numbers, arrays) for item in items]

    match held:
        case TensorGraph():
            numbers = held.position
            nodes = [[node.mnemonic, *each(*(field for _, field in node.fields()))] for node in held.nodes]
            return {"nodes": nodes, "outputs": {key: numbers[value] for key, value in held.outputs.items()}}
        case Node():
            return {"node": numbers[held]}
        case tuple():
            return each(*held)
        case Rows(least, most):
            return {"rows": [least, most]}
        case ops.Window():
            return {"window": astuple(held)}
        case DType():
            return {"dtype": held}
        case QuantFormat():
            return {"quant": held.model_dump(mode="json")}
        case TensorType(shape, dtype, quant):
            return {"type": each(shape, dtype, quant)}
        case Tensor(shape, format):
            arrays[key := f"constant.{len(arrays)}"] = np.asarray(held.read(0, held.rows))
            return {"tensor": key, "shape": shape, "format": each(format)[0]}
    return held


def _decoded(data: object, nodes: list[Node], arrays: Mapping[str, Array]) -> Any:
    match data:
        case {"nodes": list(listed), "outputs": dict(outputs)}:
            built: list[Node] = []
            for mnemonic, *encoded in listed:
                built.append(_node(mnemonic, _decoded(encoded, built, arrays)))
            inputs = [node for node in built if isinstance(node, Input)]
            return TensorGraph(inputs, {key: built[number] for key, number in outputs.items()})
        case {"node": int(number)}:
            return nodes[number]
        case list():
            return tuple(_decoded(item, nodes, arrays) for item in data)
        case {"rows": [int(least), int(most)]}:
            return Rows(least, most)
        case {"window": list(fields)}:
            return ops.Window(*fields)
        case {"dtype": str(name)}:
            return DType(name)
        case {"quant": fields}:
            return QuantFormat.model_validate(fields)
        case {"type": fields}:
            shape, dtype, quant = _decoded(fields, nodes, arrays)
            return TensorType(as_shape(shape), DType.of(dtype), quant)
        case {"tensor": str(key), "shape": list(shape), "format": format}:
            format = WeightFormat.of(format) if isinstance(format, str) else _decoded(format, nodes, arrays)
            return stored_tensor(tuple(shape), format, arrays[key])
    return data


def _node(mnemonic: str, fields: Any) -> Node:
    if "::" in mnemonic:
        op = find_op(mnemonic)
        return op.build(op.schema.bind(fields, {}))
    node: Node = fields[0].results[fields[1]] if mnemonic == Pick.mnemonic else _NODES[mnemonic](*fields)
    return node


def stored_tensor(shape: tuple[int, ...], format: WeightFormat | DType, stored: Array) -> Tensor:
    """A tensor whose rows are stored as these bytes."""
    identity = (stored.tobytes(),) if stored.size <= 64 else ()
    tensor = Tensor(shape, format, lambda start, stop: stored[start:stop], *identity)
    if stored.dtype != np.uint8 or stored.shape != (tensor.rows, tensor.row_bytes):
        raise ValueError(f"{stored.dtype}{list(stored.shape)} is not how {format}{list(shape)} is stored")
    return tensor
