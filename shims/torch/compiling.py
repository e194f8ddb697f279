"""The `torch.compile` backend. Torch's AOT autograd takes care of aliases, in-place updates and gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config, partitioners
from torch._guards import TracingContext
from torch._ops import OpOverload

from numerics.errors import ShimsError, unknown
from shims.chips import catalog
from shims.planner.split import with_fallback
from shims.protocol import Shim
from shims.torch.program import Program, Target

OPTIONS = ("chip", "knobs", "fallback", "weights")
WEIGHTS = ("packed", "fed")


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(module, backend="shims", options={...})` calls. The options are:

    - `chip`: a name or a shim, by default the lane, and `knobs`: settings for a chip that is named;
    - `fallback`: `"torch"`, or a second chip;
    - `weights`: `"packed"` once, or `"fed"` anew at each call.
    """
    options = options or {}
    if mode is not None:
        raise ShimsError(f"the shims backend has no mode {mode!r}: leave mode= out, or set knobs through options=")
    for name in options.keys() - OPTIONS:
        raise ShimsError(unknown("option", name, OPTIONS))
    if (weights := options.get("weights", "packed")) not in WEIGHTS:
        raise ShimsError(unknown("weights", weights, WEIGHTS))
    target = _target(options.get("chip", "lane"), options.get("knobs"), options.get("fallback"))

    def forward(graph: fx.GraphModule, inputs: Sequence[object]) -> Program:
        return Program(graph, _steady(inputs) if weights == "packed" else (), target, "the graph")

    def backward(graph: fx.GraphModule, inputs: Sequence[object]) -> Program:
        return Program(graph, (), target, "the backward pass")

    return aot_autograd(fw_compiler=forward, bw_compiler=backward, partition_fn=_partition)(module, example_inputs)


def _target(chip: object, knobs: object, fallback: object) -> Target:
    second = None if fallback in (None, "torch") else _chip(fallback, None)
    return Target(with_fallback(_chip(chip, knobs), second, None), fallback == "torch")


def _chip(chip: Any, knobs: object) -> Shim:
    if knobs is not None and not (isinstance(chip, str) and isinstance(knobs, Mapping)):
        raise ShimsError('knobs are a dictionary, for a chip given by name: {"chip": "lane", "knobs": {"threads": 2}}')
    shim: Shim = catalog.find(chip).build(knobs) if isinstance(chip, str) else chip
    return shim


def _traced() -> Any:
    """What AOT autograd has found out about the inputs of the graph at hand."""
    return TracingContext.get().fw_metadata


def _steady(inputs: Sequence[object]) -> list[int]:
    """The places of the parameters and buffers that the graph itself does not write to."""
    traced = _traced()
    if traced.tokens or len(traced.input_info) != len(inputs):  # torch has added inputs, and the places are off
        return []
    places = set(traced.static_input_indices) - set(traced.mutated_inp_runtime_indices)
    return sorted(place for place in places if isinstance(inputs[place], torch.Tensor))


def _partition(joint: fx.GraphModule, inputs: Any, **keywords: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Save nothing but the inputs, so that a forward pass is as fast with gradients as without.

    The backward pass then computes the activations again, which it cannot where they were random or inputs change.
    """
    ops = (node.target for node in joint.graph.nodes if node.op == "call_function")
    random = any(torch.Tag.nondeterministic_seeded in op.tags and not _attends(op) for op in ops if _is_operator(op))
    if random or _traced().mutated_inp_runtime_indices or _traced().tokens:
        return partitioners.default_partition(joint, inputs, **keywords)
    with config.patch(activation_memory_budget=0.0):
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **keywords)


def _is_operator(target: object) -> bool:
    return isinstance(target, OpOverload)


def _attends(op: OpOverload) -> bool:
    """It is tagged as random for its dropout, which the CPU's kernel never takes."""
    return "flash_attention_for_cpu" in str(op)
