"""A stretch of an FX graph that runs on the chip: one plan for each set of weights and each shape of its inputs."""

import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import fx

from numerics import Array
from numerics.locks import fork_safe_lock
from registry import idioms as ix
from registry.ir import Input, TensorGraph, Value
from shims.planner.plan import Plan, plan
from shims.protocol import Shim
from shims.torch.mapped import adopt
from shims.torch.tensors import Unsupported, as_array, as_tensor, constant_of, dtype_of, peek, type_of
from shims.torch.translation import Known, inverse, memory_order, read_by_offset, translate
from shims.torch.weights import Watch

MOST_PLANS = 64
"""For one set of weights. Past this, the plan that has rested longest is dropped."""
SETTLED = 16
"""A weight that changes again within this many calls is being trained. It is then fed at each call, not packed."""

_numbers = count()
_plans: weakref.WeakValueDictionary[int, Plan] = weakref.WeakValueDictionary()


def plans() -> list[Plan]:
    """The plans that `torch.compile` has made and still holds, oldest first."""
    return list(_plans.values())


@dataclass
class _Instance:
    """The plans for one module's weights. Modules of one class share a traced graph, and so a segment."""

    alive: Sequence[object]
    watch: Watch
    constants: dict[int, Value]
    """By the weight's place among the inputs. The other inputs are fed."""
    fed: Sequence[int]
    calls_to_settle: int = 0
    plans: dict[Hashable, tuple[Plan, Sequence[int]]] = field(default_factory=dict)


class Segment:
    def __init__(
        self,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        weights: Collection[fx.Node],
        shim: Shim,
    ) -> None:
        self.nodes, self.inputs, self.outputs, self._shim = nodes, inputs, outputs, shim
        self._weights = [place for place, node in enumerate(inputs) if node in weights]
        self._read_by_offset = list(map(inputs.index, read_by_offset(set(nodes))))
        self._parameters: Sequence[int] | None = None
        # A number that depends on data is no tensor. It is refused when the segment is first translated.
        traced = [x if isinstance(x := node.meta["val"], torch.Tensor) else torch.empty(()) for node in outputs]
        self._orders = list(map(memory_order, traced))
        self._back = [None if order == sorted(order) else inverse(order) for order in self._orders]
        self._dtypes = [x.dtype for x in traced]
        self._instances: dict[Hashable, _Instance] = {}
        self._lock = fork_safe_lock()

    def __call__(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """The results have the strides that torch traced, since views of them were traced too."""
        for place in self._read_by_offset:  # torch traces a graph again for other strides, but not for another offset
            if offset := args[place].storage_offset():
                raise Unsupported(
                    f"as_strided names an offset in the storage of an input that begins at element {offset} of it, "
                    "and a plan sees only the input's own elements: clone the input"
                )
        with self._lock:
            instance = self._instance(args)
            key = tuple([_signature(args[place]) for place in instance.fed])
            found = instance.plans.pop(key) if key in instance.plans else self._planned(instance, args)
            planned, fed = instance.plans[key] = found
        results = planned.run({self.inputs[place].name: _fed(args[place]) for place in fed})
        return list(map(_restored, [results[node.name] for node in self.outputs], self._back, self._dtypes))

    def _instance(self, args: Sequence[Any]) -> _Instance:
        """Its parameters tell a module from another. A buffer that is replaced merely counts as changed."""
        if self._parameters is None:
            self._parameters = [place for place in self._weights if isinstance(args[place], torch.nn.Parameter)]
        key = tuple([id(args[place]) for place in self._parameters])
        old = self._instances.get(key)
        if old is None:
            packed = self._weights
        elif changed := old.watch.changed([args[place] for place in old.constants]):
            packed = [place for at, place in enumerate(old.constants) if old.calls_to_settle <= 0 or at not in changed]
        else:
            old.calls_to_settle -= 1
            return old
        adopt([args[place] for place in packed])
        forget = _forgetting(weakref.ref(self), key)
        self._instances[key] = _Instance(
            alive=[weakref.ref(args[place], forget) for place in self._parameters],
            constants={place: constant_of(args[place]) for place in packed},
            watch=Watch([args[place] for place in packed]),
            fed=sorted(set(range(len(args))) - set(packed)),
            calls_to_settle=SETTLED if old else 0,
        )
        return self._instances[key]

    def _planned(self, instance: _Instance, args: Sequence[Any]) -> tuple[Plan, Sequence[int]]:
        fed = [place for place in instance.fed if not _is_number(args[place])]
        inputs = [Input(self.inputs[place].name, type_of(args[place])) for place in fed]
        values = instance.constants | dict(zip(fed, inputs, strict=True))
        known: Known = {
            node: values[place] if place in values else _number(args[place]) for place, node in enumerate(self.inputs)
        }
        translate(self.nodes, known)
        outputs = {x.name: ix.transpose(known[x], order) for x, order in zip(self.outputs, self._orders, strict=True)}
        sibling = next((planned for planned, _ in instance.plans.values()), None)
        planned = _plans[next(_numbers)] = plan(TensorGraph(inputs, outputs), self._shim, share=sibling, borrow=True)
        if len(instance.plans) == MOST_PLANS:
            del instance.plans[next(iter(instance.plans))]
        return planned, fed


def _forgetting(segment: "weakref.ref[Segment]", key: Hashable) -> Any:
    def forget(_: object) -> None:
        if owner := segment():
            owner._instances.pop(key, None)

    return forget


def _is_number(arg: object) -> bool:
    """Torch passes a Python float that varies as a float64 tensor without axes. Like a size, it keys the plan."""
    return not isinstance(arg, torch.Tensor) or (arg.dtype is torch.float64 and not arg.shape)


def _signature(arg: Any) -> Hashable:
    return repr(arg.item() if isinstance(arg, torch.Tensor) else arg) if _is_number(arg) else arg.shape


def _number(arg: object) -> object:
    return ix.constant(as_array(arg)) if isinstance(arg, torch.Tensor) else arg


def _fed(tensor: torch.Tensor) -> Array:
    """A parameter that this plan is fed may be packed by another, whose watch must not take this for a write."""
    if isinstance(tensor, torch.nn.Parameter) and tensor.is_cpu:
        return peek(tensor).view(dtype_of(tensor.dtype).numpy)
    return as_array(tensor)


def _restored(array: Array, order: Sequence[int] | None, dtype: torch.dtype) -> torch.Tensor:
    tensor = as_tensor(array if order is None else array.transpose(order))
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # a chip that computes in float64 gives that
