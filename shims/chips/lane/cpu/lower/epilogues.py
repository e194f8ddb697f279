"""Every dense op as GEMMs that each have an epilogue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, assert_never, cast

from registry import ops
from registry.ir import Input, Placed, Site, TensorGraph, Value
from shims.chips.lane.cpu.lower.chains import Sums, ends_of, finish_routine
from shims.chips.lane.loops import as_matrix
from shims.runtime.launches import Arguments, Pointer

Bare: TypeAlias = ops.Linear | ops.MatMul | ops.IntLinear | ops.Conv
Dense: TypeAlias = Bare | ops.ChainedProduct | ops.LinearEpilogue | ops.MergedLinear | ops.GatedLinear


@dataclass(frozen=True)
class Epilogue:
    """`body` takes the sums and then the extras, and gives `out`."""

    body: TensorGraph
    extras: Sequence[Placed]
    out: Placed
    sums: Sums = "plain"

    @staticmethod
    def of(function: Callable[..., Value], extras: Sequence[Placed], out: Placed) -> "Epilogue":
        inputs = [Input(str(number), placed.type) for number, placed in enumerate((out, *extras))]
        return Epilogue(TensorGraph(inputs, {"out": function(*inputs)}), extras, out)

    @staticmethod
    def adding(terms: Sequence[Placed], out: Placed) -> "Epilogue":
        return Epilogue.of(lambda sums, *others: sum(others, start=sums), terms, out)

    def arguments(self) -> Arguments:
        steps = [cast(tuple[int, int], as_matrix(extra.type, self.out.type)) for extra in self.extras]
        pitches = (*(pitch for pitch, _ in steps), self.out.type.capacity[-1])
        arrays = (*zip(map(Pointer.to, (*self.extras, self.out)), pitches, strict=True), *ends_of(self.body))
        return {"arrays": arrays, "finish": finish_routine(self.body, steps, self.sums)}


@dataclass(frozen=True)
class Gemm:
    op: Bare
    x: Placed
    weight: Placed
    epilogue: Epilogue


def gemms_of(op: Dense, at: Site) -> list[Gemm]:
    """In the order in which they must run."""
    (x, weight, *others), out = at.operands, at.results[0]
    match op:
        case ops.Linear() | ops.MatMul() | ops.IntLinear() | ops.Conv():
            return [Gemm(op, x, weight, Epilogue.adding((), out))]
        case ops.ChainedProduct():
            return [Gemm(op.product(), x, weight, Epilogue(op.body, others, out))]
        case ops.LinearEpilogue():
            return [Gemm(ops.Linear(op.x, op.weight), x, weight, Epilogue.adding(others, out))]
        case ops.MergedLinear():
            biases = iter(at.operands[1 + len(op.weights) :])
            terms = [[] if bias is None else [next(biases)] for bias in op.biases]
            return [
                Gemm(ops.Linear(op.x, matrix), x, packed, Epilogue.adding(added, result))
                for matrix, packed, added, result in zip(op.weights, at.operands[1:], terms, at.results, strict=False)
            ]
        case ops.GatedLinear():
            gate = Epilogue.of(lambda sums: ops.Activate(sums, op.activation), (), out)
            return [
                Gemm(ops.Linear(op.x, op.gate), x, weight, gate),
                Gemm(ops.Linear(op.x, op.up), x, others[0], Epilogue.of(ops.Mul, [out], out)),
            ]
        case _:
            assert_never(op)
