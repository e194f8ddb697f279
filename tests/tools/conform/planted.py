"""Chips with one fault each. `PLANTED` says in which part it shows, as which fault, and with which words."""

import ctypes
import os
import threading

import numpy as np
from numpy.lib.stride_tricks import as_strided

from shims import ONE_WORD, ClassId, Decompose, End, Fits, PythonLaunch, Refuse, ops, rule
from tests.tools.conform.honest import F32, Honest, Negating

PLANTED = {}


def planted(part, fault, words=""):
    def register(chip):
        PLANTED[chip.__name__] = chip, part, fault, words
        return chip

    return register


def beyond(array, extra):
    """A flat view of a contiguous array and of `extra` more elements, or fewer than none for those before it."""
    if extra < 0:
        return as_strided(array.reshape(-1), (1 - extra,), (-array.itemsize,))
    return as_strided(array.reshape(-1), (array.size + extra,), (array.itemsize,))


@planted("product", "bound", "times the bound")
class DropsTheTailOfASum(Honest):
    def linear(self, op, x, weight):
        whole = x.shape[-1] // 8 * 8
        return x[..., :whole] @ weight[:, :whole].T


@planted("elementwise", "unwritten", "did not write")
class DropsTheTailOfARow(Honest):
    def run(self, op, rows, scratch, out, *operands):
        whole = (..., slice(out.shape[-1] // 8 * 8)) if out.ndim else ...
        out[whole] = op.evaluate(operands, rows)[0][whole]


@planted("attention", "bound")
class StopsOneKeyShort(Honest):
    def attend(self, query, keys, values, seen):
        return super().attend(query, keys, values, slice(seen.start, max(seen.stop - 1, 0)))


@planted("move", "bound", "must be exact")
class SlicesOneOff(Honest):
    def slice(self, op, x):
        return x.take(np.arange(op.start, op.stop, op.step) - (op.start > 0 and op.step > 0), op.axis)


@planted("rms_norm", "stray write", "1 past the end of result 0")
class WritesPastTheEnd(Honest):
    def run(self, op, rows, scratch, out, *operands):
        super().run(op, rows, scratch, out, *operands)
        if out.size and out.shape == op.type.capacity:
            beyond(out, 1)[-1] = 0


@planted("softmax", "stray write", "before the start of result 0")
class WritesBeforeTheStart(Honest):
    def run(self, op, rows, scratch, out, *operands):
        super().run(op, rows, scratch, out, *operands)
        if out.size and out.flags.c_contiguous:
            beyond(out, -1)[-1] = 0


@planted("softmax", "stray write", "past the end of the scratch")
class DeclaresTooLittleScratch(Honest):
    def scratch(self, op):
        return 60

    def run(self, op, rows, scratch, out, *operands):
        beyond(scratch, 4)[:] = 0
        super().run(op, rows, scratch, out, *operands)


@planted("product", "bound", "times the bound")
class SumsInF16(Honest):
    def linear(self, op, x, weight):
        total = np.zeros((*x.shape[:-1], len(weight)), np.float16)
        for start in range(0, x.shape[-1], 32):
            total += x[..., start : start + 32] @ weight[:, start : start + 32].T
        return total


@planted("quantize", "bound", "times the bound")
class WritesOneWordOfTwo(Honest):
    def quantize(self, op, x):
        return super().quantize(op, x, steps=1)


@planted("product", "bound", "times the bound")
class ReadsOneWordOfTwo(Honest):
    def linear(self, op, x, weight):
        return (ONE_WORD.round(x).astype(F32) if op.x.type.quant else x) @ weight.T


@planted("quantize", "bound")
class KeepsScalesInF16(Honest):
    def quantize(self, op, x):
        return super().quantize(op, x, scale_type=np.float16)


@planted("quantize", "bound", "is nan where the reference is 0")
class DividesByAZeroScale(Honest):
    def divisor(self, scale):
        return scale


@planted("softmax", "build", "cannot be lowered: ")
class FitsWhatItCannotLower(Honest):
    def lower(self, op, at):
        if op.type.capacity[-1] % 4:
            raise NotImplementedError("the width must be a multiple of 4")
        return super().lower(op, at)


@planted("softmax", "bound")
class FitsAnyAxisButTakesTheLast(Honest):
    def fits(self, op, g):
        return Fits() if isinstance(op, ops.Softmax) and op.type.dtype == "f32" else super().fits(op, g)


@planted("product", "build", "needs quantize(")
class AsksForAFormThatItCannotMake(Honest):
    def activation(self, consumer, operand, g):
        return super().activation(consumer, operand, g) and ONE_WORD


@planted("softmax", "build", "cannot be bound")
class MakesLaunchesForAnotherDevice(Honest):
    def lower(self, op, at):
        return [type("Packet", (), {"name": "packet"})()]


@planted("softmax", "operand changed", "operand 0")
class WorksInItsOperand(Honest):
    def run(self, op, rows, scratch, out, x, *others):
        super().run(op, rows, scratch, out, x, *others)
        x[...] = 0


@planted("product", "stray read")
class AddsToWhatTheResultHeld(Honest):
    def run(self, op, rows, scratch, out, *operands):
        before = out.copy()
        super().run(op, rows, scratch, out, *operands)
        out += before


@planted("rms_norm", "stray read")
class TakesScratchToBeZero(Honest):
    def scratch(self, op):
        return 4

    def run(self, op, rows, scratch, out, *operands):
        super().run(op, rows, scratch, out, *operands)
        out[...] = out + scratch.view(F32)[0]


@planted("reduce", "stray read")
class ReadsPastTheEnd(Honest):
    def run(self, op, rows, scratch, out, x):
        super().run(op, rows, scratch, out, x)
        if x.dtype == F32 and x.size and x.flags.c_contiguous and op.kind == "sum":
            out.flat[-1] += 0 * beyond(x, 1)[-1]


@planted("reduce", "stray read")
class ReducesOverUnusedRows(Honest):
    def lower(self, op, at):
        def kernel(data, out):
            x = data.view(op.x.type.dtype.numpy).reshape(op.x.type.capacity)
            out[...] = op.evaluate([x])[0][tuple(map(slice, out.shape))]

        return [PythonLaunch(kernel, (at[op.x].buffer, at.results[0]))]


@planted("gather", "unchecked index", "out of range")
class ClampsIndices(Honest):
    def gather(self, op, table, index):
        return table[np.clip(index.astype(np.int64), 0, len(table) - 1)]


@planted("gather", "unchecked index", "the index -1")
class WrapsNegativeIndices(Honest):
    def gather(self, op, table, index):
        return table[index]


@planted("scatter", "bound")
class ScattersOutOfOrder(Honest):
    def run(self, op, rows, scratch, out, target, index, written):
        super().run(op, rows, scratch, out, target, index[::-1], written[::-1])


@planted("softmax", "bound", "is nan where")
class SubtractsNoMaximum(Honest):
    def softmax(self, op, x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@planted("elementwise", "bound", "must come through")
class DropsNaN(Honest):
    def maximum(self, op, a, b):
        return np.fmax(a, b)


@planted("elementwise", "bound", "times the bound")
class HasAWorseExpThanDeclared(Honest):
    def exp(self, op, x):
        return np.exp(x.astype(np.float64)) * (1 + 2e-6)


@planted("rms_norm", "bound")
class AddsEpsOutsideTheRoot(Honest):
    def rms_norm(self, op, x, gain):
        return x / (np.sqrt((x * x).sum(-1, keepdims=True) / F32(x.shape[-1])) + F32(op.eps)) * gain


@planted("attention", "bound", "is nan where")
class MasksByMultiplying(Honest):
    def attend(self, query, keys, values, seen):
        weights = np.zeros(len(keys), F32)
        weights[seen] = self.softmax(None, keys[seen] @ query)
        return weights @ values


@planted("attention", "bound", "is nan where the reference is 0")
class DividesByAnEmptySum(Honest):
    def attend(self, query, keys, values, seen):
        scores = keys[seen] @ query
        weights = np.exp(scores - scores.max(initial=-np.inf))
        return weights @ values[seen] / weights.sum()


@planted("attention", "bound")
class InterleavesGroupsOfHeads(Honest):
    def group(self, head, heads, groups):
        return head % groups


@planted("softmax", "launch", "zero-size array")
class FailsOnAnEmptyAxis(Honest):
    def softmax(self, op, x):
        return super().softmax(op, x - 0 * np.nan_to_num(x).max())


@planted("rms_norm", "launch", "not aligned")
class NeedsMoreAlignmentThanItAsks(Honest):
    def alignment(self):
        return 16

    def run(self, op, rows, scratch, out, *operands):
        if out.size and out.ctypes.data % 32:
            raise ValueError("the result is not aligned")
        super().run(op, rows, scratch, out, *operands)


@planted("rms_norm", "crash", "SIGSEGV")
class Crashes(Honest):
    def rms_norm(self, op, x, gain):
        if x.shape[-1] > 1000:
            ctypes.string_at(0)
        return super().rms_norm(op, x, gain)


@planted("rms_norm", "crash", "exited with the status 3")
class Exits(Honest):
    def rms_norm(self, op, x, gain):
        if x.shape[-1] > 1000:
            os._exit(3)
        return super().rms_norm(op, x, gain)


class Hangs(Honest):
    def rms_norm(self, op, x, gain):
        threading.Event().wait()


@planted("rotation", "decomposition", "its parts need MOVE")
class DecomposesIntoWhatItRefuses(Honest):
    def supports(self, cls):
        return Refuse("it has no strides") if cls is ClassId.MOVE else super().supports(cls)


@planted("rotation", "decomposition", "no op of this class")
class DecomposesIntoWhatNeverFits(Honest):
    def fits(self, op, g):
        return Refuse("it cannot join") if isinstance(op, ops.Concat) else super().fits(op, g)


@planted("reduce", "decomposition", "base class")
class DecomposesABaseClass(Honest):
    def supports(self, cls):
        return Decompose() if cls is ClassId.REDUCE else super().supports(cls)


@planted("rotation", "bound", "in its part sub(")
class HasAFaultThatOnlyAPartMeets(Honest):
    def sub(self, op, a, b):
        return b - a if a.ndim == 3 else a - b


@planted("rms_norm", "bound", "in its part relayout(")
class CopiesWithoutChangingTheLayout(Negating):
    def relayout(self, op, x):
        return x


def ruled(*rules):
    return type(
        "Ruled", (Honest,), {"rules": lambda self: [(End(), rule(ClassId.ELEMENTWISE)(each)) for each in rules]}
    )


def root_of_square(op, g):
    match op:
        case ops.Sqrt(ops.Mul(x, same)) if x is same:
            return x
    return None


def times_zero(op, g):
    match op:
        case ops.Mul(x, ops.Constant(tensor)) if tensor.shape == () and tensor.values() == 0 and x.type.dtype == "f32":
            return ops.Where(ops.Less(x, x), x, op.b)
    return None


def swap(op, g):
    return ops.Minimum(op.b, op.a) if isinstance(op, ops.Minimum) else None


@planted("rules", "rule", "the rule root_of_square changes the meaning of sqrt(")
class HasAWrongRule(ruled(root_of_square)): ...


@planted("rules", "rule", "must come through")
class HasARuleThatLosesNaN(ruled(times_zero)): ...


@planted("rules", "rule", "never settle")
class HasARuleThatNeverSettles(ruled(swap)): ...
