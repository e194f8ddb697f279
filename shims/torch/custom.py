"""Custom ops in torch: through its dispatcher, or bound directly."""

from collections.abc import Callable
from typing import Any

import torch

from numerics import ShimsError
from registry.ops.custom import Arguments
from shims.custom import CustomOp, find_op, lookup
from shims.custom.functions import disagreement
from shims.importing import blamed
from shims.torch.tensors import as_array, as_tensor, torch_dtype, type_of

_registered: dict[str, CustomOp] = {}


def register_op(op: CustomOp | str) -> Any:
    """Make the op `torch.ops.<namespace>.<name>`, and return that. Doing so again changes nothing."""
    op = _op(op)
    namespace, _, name = op.name.partition("::")
    if _registered.get(op.name) is not op:
        if op.name not in _registered and hasattr(getattr(torch.ops, namespace), name):
            raise ShimsError(f"torch.ops.{namespace}.{name} exists already: give {op.name} at {op.origin} another name")
        with blamed(f"torch does not take {op.schema}"):
            _Dispatched(op).register()
        _registered[op.name] = op
    return getattr(getattr(torch.ops, namespace), name)


def direct(op: CustomOp | str) -> Callable[..., Any]:
    """The op as a plain function on CPU tensors. It skips the dispatcher, and so autograd, devices and tracing."""
    op = _op(op)

    def array(tensor: object) -> object:
        if not isinstance(tensor, torch.Tensor):
            raise ShimsError(f"{op.name} takes tensors, not {type(tensor).__name__}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ShimsError(f"a direct call of {op.name} would lose a gradient: use register_op(), or torch.no_grad()")
        return as_array(tensor)

    def call(*args: object, **kwargs: object) -> object:
        return _computed(op, op.schema.with_tensors(op.schema.bind(args, kwargs), array))

    return call


def lowering(op: torch._ops.OpOverload) -> CustomOp | None:
    """What builds one of torch's ops in a graph, if it is a custom op of ours."""
    name = op._schema.name
    return _registered.get(name) or lookup(name)


def _op(op: CustomOp | str) -> CustomOp:
    return op if isinstance(op, CustomOp) else find_op(op)


def _computed(op: CustomOp, arrays: Arguments) -> object:
    results = tuple(map(as_tensor, op.compute(arrays)))
    return results[0] if len(results) == 1 else results


class _Dispatched:
    """What the dispatcher calls. It leaves out arguments that have their defaults."""

    def __init__(self, op: CustomOp) -> None:
        self._op, self._schema = op, op.schema

    def register(self) -> None:
        theirs = torch.library.custom_op(
            self._op.name, self.on_cpu, mutates_args=(), device_types="cpu", schema=self._schema.signature
        )
        theirs.register_fake(self.fake)
        theirs.register_autograd(self.backward, setup_context=self.keep)

    def on_cpu(self, *args: object) -> object:
        return _computed(self._op, self._schema.with_tensors(self._schema.bind(args, {}), as_array))

    def fake(self, *args: object) -> object:
        device = next(each.device for each in args if isinstance(each, torch.Tensor))
        types: Any = self._op.types(self._schema.with_tensors(self._schema.bind(args, {}), type_of))
        results = tuple(torch.empty(type.shape, dtype=torch_dtype(type.dtype), device=device) for type in types)
        return results[0] if len(results) == 1 else results

    def keep(self, ctx: Any, inputs: Arguments, output: object) -> None:
        ctx.save_for_backward(*(each for each in inputs if isinstance(each, torch.Tensor)))
        ctx.arguments = self._schema.with_tensors(inputs, lambda tensor: ...)

    def backward(self, ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        op, saved = self._op, iter(ctx.saved_tensors)
        if op.gradient is None:
            raise ShimsError(f"{op.name} has no backward: give it one with @op.backward")
        with blamed(f"the backward of {op.name}"):
            answer = op.gradient(*self._schema.with_tensors(ctx.arguments, lambda _: next(saved)), *grads)
        answers = list(answer) if isinstance(answer, tuple | list) else [answer]
        tensors = [each.name for each in self._schema.parameters if each.is_tensor]
        if len(answers) != len(tensors):
            how = f"it gave {len(answers)} gradients, not one for each of {', '.join(tensors)}"
            raise disagreement(self._schema, "backward", how)
        named = dict(zip(tensors, answers, strict=True))
        needed = zip(self._schema.names, ctx.needs_input_grad, strict=False)
        return tuple(named[name] if wanted else None for name, wanted in needed)
