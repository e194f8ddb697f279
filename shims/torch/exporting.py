"""A module as a graph, by way of `torch.export`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from numerics import DType, ShimsError
from registry import idioms as ix
from registry.ir import Input, Node, State, TensorGraph, TensorType, Value
from shims.importing import blamed
from shims.torch.aten import TABLE
from shims.torch.aten.corrected import corrected
from shims.torch.tensors import Unsupported, constant_of, type_of
from shims.torch.translation import ASSERTIONS, Known, lacking, listed, translate


def export(
    module: torch.nn.Module, args: Sequence[Any] | torch.Tensor = (), kwargs: Mapping[str, Any] | None = None
) -> TensorGraph:
    """The graph of `module(*args, **kwargs)`, for inputs of these shapes.

    Inputs have the names of `forward`'s parameters. Outputs have their keys or field names, and else are `output`, or
    `output_0` and so on. The weights are read when a plan first runs.
    """
    if not isinstance(module, torch.nn.Module):
        raise ShimsError(f"export() takes a torch.nn.Module, not a {type(module).__name__}")
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    with blamed("torch.export cannot trace the module"), torch.no_grad(), corrected:
        # Torch would take two inputs that have one tensor for their example to be one input.
        examples = pytree.tree_map_only(torch.Tensor, torch.clone, (args, dict(kwargs or {})))
        program = torch.export.export(module, *examples)
        program = program.run_decompositions(_decompositions())
    return _graph_of(program)


def _decompositions() -> dict[Any, Any]:
    """Torch's, but for the ops that the table takes whole. A view cannot be kept if it might be a copy instead."""
    table = torch.export.default_decompositions().materialize()
    return {op: parts for op, parts in table.items() if op not in TABLE or (op.is_view and op._can_decompose())}


def _graph_of(program: ExportedProgram) -> TensorGraph:
    signature, tensors = program.graph_signature, {**program.state_dict, **program.constants}
    nodes = {node.name: node for node in program.graph.nodes}
    weights, names, constant = {}, {}, cache(constant_of)  # tied weights are one constant
    for spec in signature.input_specs:
        node = nodes[spec.arg.name]
        if spec.kind is InputKind.USER_INPUT:
            names[node] = node.name
        elif isinstance(held := tensors.get(spec.target or ""), torch.Tensor):
            names[node], weights[node] = spec.target or "", constant(held)
    results = list(zip(signature.output_specs, program.graph.output_node().args[0], strict=True))
    outputs = [node for spec, node in results if spec.kind is OutputKind.USER_OUTPUT]
    by_name = {name: node for node, name in names.items()}
    written = {by_name[spec.target]: node for spec, node in results if spec.target in by_name}
    weights |= {node: constant_of(tensors[names[node]].clone()) for node in written if node in weights}
    named_outputs = zip(output_names(program.call_spec.out_spec), outputs, strict=True)
    return assembled(program.graph, names, weights, named_outputs, written)


def output_names(structure: pytree.TreeSpec) -> list[str]:
    paths, _ = pytree.tree_flatten_with_path(structure.unflatten(range(structure.num_leaves)))
    return [output_name([str(key).strip(".[]'") for key in path]) for path, _ in paths]


def output_name(path: Sequence[str]) -> str:
    return "_".join(path if path and not path[0].isdigit() else ["output", *path])


def assembled(
    graph: fx.Graph,
    names: Mapping[fx.Node, str],
    weights: Mapping[fx.Node, Value],
    outputs: Iterable[tuple[str, object]],
    written: Mapping[fx.Node, fx.Node],
) -> TensorGraph:
    """A weight that is `written` becomes a state, and an input that is written an output of the same name."""
    known: Known = {}
    inputs, states = [], {}
    started = State("started", TensorType((), DType.BOOL))
    for node, name in names.items():
        traced = node.meta.get("val")
        if node in weights and node in written:
            states[node] = State(name, weights[node].type)
            known[node] = ix.where(started, states[node], weights[node])
        elif node in weights:
            known[node] = weights[node]
        elif isinstance(traced, torch.Tensor):
            inputs.append(known.setdefault(node, Input(name, type_of(traced))))
        else:
            known[node] = traced
    nodes = [node for node in graph.nodes if node.op in ("call_function", "get_attr")]
    try:
        for node in graph.find_nodes(op="placeholder"):
            known.setdefault(node, None)
        translate(nodes, known)
    except Unsupported:
        if reasons := lacking(nodes):
            raise Unsupported(f"the module has ops that cannot be lowered:{listed(reasons)}") from None
        raise
    values: dict[str, object] = {}
    rewritten = {names[node]: known[new] for node, new in written.items() if node not in states}
    for name, result in outputs:
        while name in values or name in rewritten:
            name += "_"
        values[name] = known[result] if isinstance(result, fx.Node) else None
    values |= rewritten
    updates: dict[State, Value] = {state: known[written[node]] for node, state in states.items()}
    if updates:
        updates[started] = ix.full((), True, DType.BOOL)
    for node in (node for node in nodes if node.target in ASSERTIONS):  # a graph keeps only what leaves it
        updates[State(node.name, known[node].type)] = known[node]
    return TensorGraph(inputs, {name: x for name, x in values.items() if isinstance(x, Node)}, updates)
