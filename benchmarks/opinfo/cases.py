"""The cases of the database: a call, its arguments, and a name that finds it again."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

Kind = Literal["sample", "extreme", "gradient", "error"]
KINDS: tuple[Kind, ...] = get_args(Kind)
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "i64": torch.int64, "i32": torch.int32, "u8": torch.uint8}
OPS: dict[str, OpInfo] = {op.full_name: op for op in op_db}


class Group(NamedTuple):
    """The cases that one call of an op's generator makes. Error inputs have dtypes of their own."""

    op: str
    kind: Kind
    dtype: str


@dataclass(frozen=True)
class Case:
    group: Group
    number: int
    sample: SampleInput

    @property
    def name(self) -> str:
        return " ".join([*self.group, str(self.number)])

    @property
    def op(self) -> OpInfo:
        return OPS[self.group.op]

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.sample.input, *self.sample.args), self.sample.kwargs


def groups(name: str, kinds: Sequence[Kind], dtypes: Sequence[str]) -> Iterator[Group]:
    op = OPS[name]
    for kind in kinds:
        if kind == "error":
            supported = ["any"] if op.error_inputs_func else []
        elif kind == "gradient":
            differentiable = op.supported_backward_dtypes("cpu") if op.supports_autograd else ()
            supported = [dtype for dtype in dtypes if DTYPES[dtype] in differentiable]
        elif kind == "sample" or op.reference_inputs_func:
            supported = [dtype for dtype in dtypes if op.supports_dtype(DTYPES[dtype], "cpu")]
        else:
            supported = []
        yield from (Group(name, kind, dtype) for dtype in supported)


def cases(group: Group, most: int | None) -> list[Case]:
    """Up to `most` of them, in a seeded order, so that a deeper run begins with the cases of a shallower one."""
    op = OPS[group.op]
    torch.manual_seed(0)
    if group.kind == "error":
        samples = [each.sample_input for each in op.error_inputs("cpu")]
    else:
        make = op.reference_inputs if group.kind == "extreme" else op.sample_inputs
        samples = list(make("cpu", DTYPES[group.dtype], requires_grad=group.kind == "gradient"))
    found = [Case(group, number, sample) for number, sample in enumerate(samples)]
    random.Random(" ".join(group)).shuffle(found)
    if group.kind == "extreme":  # most reference inputs only vary the layout
        found.sort(key=lambda case: not _is_extreme(case.sample.input))
    return found[:most]


def _is_extreme(x: object) -> bool:
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_complex():
        return False
    return not bool((x.double().abs() < 100).all())
