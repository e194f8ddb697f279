"""Pointers, loads and stores. Offsets and strides count elements. Narrow floats load as f32, and round when stored."""

import operator
from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils, imputils, types, typing
from numba.core.typing.templates import AbstractTemplate, infer_global

from numerics import DType
from shims.vector.emit import INT, WORD, broadcast, call, either, loaded, rows_of, scalar_as, splat, stored, suffix
from shims.vector.frontend import Emit, Numba, primitive
from shims.vector.values import LANES, SCALARS, PointerType, VectorType, in_memory, known, lane_dtype


def _word(b: Numba, value: Numba, type: Numba) -> Numba:
    return scalar_as(b, value, type, DType.I64)


def _first(b: Numba, count: Numba, lanes: int) -> Numba:
    """The mask of the first `count` lanes."""
    few = b.trunc(call(b, "llvm.smin.i64", WORD, call(b, "llvm.smax.i64", WORD, count, WORD(0)), WORD(lanes)), INT)
    return b.icmp_signed("<", ir.VectorType(INT, lanes)(list(range(lanes))), splat(b, few, lanes))


def _starts(b: Numba, p: Numba, stride: Numba, rows: int) -> list[Numba]:
    return [b.gep(p, [b.mul(stride, WORD(row))]) for row in range(rows)]


def _load(b: Numba, dtype: DType, shape: VectorType, starts: Sequence[Numba], count: Numba = None) -> Numba:
    raw = ir.VectorType(in_memory(dtype), shape.lanes)
    pointers = [b.bitcast(start, raw.as_pointer()) for start in starts]

    def whole() -> Numba:
        return shape.joined(b, [loaded(b, b.load(p, align=1), dtype) for p in pointers])

    def some() -> Numba:
        name, mask = f"llvm.masked.load.{suffix(raw)}.p0", _first(b, count, shape.lanes)
        return shape.joined(b, [loaded(b, call(b, name, raw, p, INT(1), mask, raw(None)), dtype) for p in pointers])

    return whole() if count is None else either(b, b.icmp_signed(">=", count, WORD(shape.lanes)), whole, some)


def _store(b: Numba, dtype: DType, rows: Sequence[Numba], starts: Sequence[Numba], count: Numba = None) -> None:
    raws = [stored(b, row, dtype) for row in rows]
    raw = raws[0].type
    pairs = [(value, b.bitcast(start, raw.as_pointer())) for value, start in zip(raws, starts, strict=True)]

    def whole() -> None:
        for value, p in pairs:
            b.store(value, p, align=1)

    def some() -> None:
        for value, p in pairs:
            call(b, f"llvm.masked.store.{suffix(raw)}.p0", ir.VoidType(), value, p, INT(1), _first(b, count, raw.count))

    if count is None:
        whole()
    else:
        either(b, b.icmp_signed(">=", count, WORD(raw.count)), whole, some)


def _shape(p: Numba, lanes: Numba, rows: Numba = None) -> VectorType:
    if not isinstance(p, PointerType):
        raise TypeError("needs a pointer")
    return VectorType(lane_dtype(p.element), known(lanes, LANES), known(rows, 1))


def _check_store(p: Numba, v: Numba, rows: int) -> None:
    if _shape(p, None).element is not v.element or v.rows != rows:
        raise TypeError("the vector does not suit the pointer")


@primitive
def load(p: Numba, lanes: Numba = None) -> tuple[Numba, Emit]:
    """load(p, lanes=LANES)"""
    shape = _shape(p, lanes)
    return shape, lambda b, start, *_: _load(b, p.element, shape, [start])


@primitive
def load_some(p: Numba, count: Numba, lanes: Numba = None) -> tuple[Numba, Emit]:
    """load_some(p, count, lanes=LANES): at most `count` elements are read; the other lanes are zero."""
    shape = _shape(p, lanes)
    return shape, lambda b, start, n, *_: _load(b, p.element, shape, [start], _word(b, n, count))


@primitive
def load_rows(p: Numba, stride: Numba, count: Numba, rows: Numba, lanes: Numba = None) -> tuple[Numba, Emit]:
    """load_rows(p, stride, count, rows, lanes=LANES): `load_some` for rows that lie `stride` apart."""
    shape = _shape(p, lanes, rows)

    def emit(b: Numba, start: Numba, step: Numba, n: Numba, *_: Numba) -> Numba:
        return _load(b, p.element, shape, _starts(b, start, _word(b, step, stride), shape.rows), _word(b, n, count))

    return shape, emit


@primitive
def spread(p: Numba, stride: Numba = None, rows: Numba = None, lanes: Numba = None) -> tuple[Numba, Emit]:
    """spread(p, stride=0, rows=1, lanes=LANES): every lane of row r is p[r * stride]."""
    shape = _shape(p, lanes, rows)

    def emit(b: Numba, start: Numba, step: Numba = None, *_: Numba) -> Numba:
        starts = [start] if step is None else _starts(b, start, _word(b, step, stride), shape.rows)
        return shape.joined(b, [broadcast(b, at, p.element, shape.lanes) for at in starts])

    return shape, emit


@primitive
def gather(p: Numba, stride: Numba, count: Numba) -> tuple[Numba, Emit]:
    """gather(p, stride, count): lane i is p[i * stride]; lanes from `count` on are zero."""
    shape = _shape(p, None)

    def emit(b: Numba, start: Numba, step: Numba, n: Numba) -> Numba:
        raw = ir.VectorType(in_memory(p.element), LANES)
        slot = cgutils.alloca_once(b, raw)
        b.store(raw(None), slot)
        with cgutils.for_range(b, call(b, "llvm.smin.i64", WORD, _word(b, n, count), WORD(LANES))) as loop:
            element = b.load(b.gep(start, [b.mul(loop.index, _word(b, step, stride))]), align=1)
            b.store(element, b.gep(b.bitcast(slot, start.type), [loop.index]))
        return shape.joined(b, [loaded(b, b.load(slot), p.element)])

    return shape, emit


@primitive
def store(p: Numba, v: Numba) -> tuple[Numba, Emit]:
    """store(p, v)"""
    _check_store(p, v, 1)
    return types.none, lambda b, start, value: _store(b, p.element, rows_of(b, value, v, v), [start])


@primitive
def store_some(p: Numba, v: Numba, count: Numba) -> tuple[Numba, Emit]:
    """store_some(p, v, count): at most `count` elements are written."""
    _check_store(p, v, 1)
    return types.none, lambda b, at, value, n: _store(b, p.element, rows_of(b, value, v, v), [at], _word(b, n, count))


@primitive
def store_rows(p: Numba, stride: Numba, v: Numba, count: Numba) -> tuple[Numba, Emit]:
    """store_rows(p, stride, v, count): `store_some` for rows that lie `stride` apart."""
    _check_store(p, v, v.rows)

    def emit(b: Numba, start: Numba, step: Numba, value: Numba, n: Numba) -> None:
        starts = _starts(b, start, _word(b, step, stride), v.rows)
        _store(b, p.element, rows_of(b, value, v, v), starts, _word(b, n, count))

    return types.none, emit


@primitive
def view(p: Numba, dtype: Numba) -> tuple[Numba, Emit]:
    """view(p, F32): the same address, as a pointer to another dtype."""
    _shape(p, None)
    return PointerType(known(dtype)), lambda b, at, _: b.bitcast(at, in_memory(known(dtype)).as_pointer())


@primitive
def pointer(address: Numba, dtype: Numba) -> tuple[Numba, Emit]:
    """pointer(array.ctypes.data, F32)"""
    return PointerType(known(dtype)), lambda b, at, _: b.inttoptr(at, in_memory(known(dtype)).as_pointer())


@primitive
def stack(dtype: Numba, size: Numba) -> tuple[Numba, Emit]:
    """stack(F32, size): room that is not cleared, and lasts until the routine returns. `size` is a constant."""
    element, count = in_memory(known(dtype)), known(size)

    def emit(b: Numba, *_: Numba) -> Numba:
        with b.goto_entry_block():
            room = b.alloca(ir.ArrayType(element, count))
            room.align = 64
        return b.bitcast(room, element.as_pointer())

    return PointerType(known(dtype)), emit


@primitive
def is_null(p: Numba) -> tuple[Numba, Emit]:
    return types.boolean, cgutils.is_null


@primitive
def prefetch(p: Numba) -> tuple[Numba, Emit]:
    """Start reading the cache line at p. Any address will do."""

    def emit(b: Numba, at: Numba) -> None:
        call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(at, cgutils.voidptr_t), INT(0), INT(3), INT(1))

    return types.none, emit


@infer_global(operator.add)
@infer_global(operator.iadd)
class _Advance(AbstractTemplate):  # type: ignore[misc]
    def generic(self, args: Sequence[Numba], kwargs: Numba) -> Numba:
        if len(args) == 2 and isinstance(args[0], PointerType) and isinstance(args[1], types.Integer):
            return typing.signature(args[0], args[0], types.int64)
        return None


@infer_global(operator.getitem)
@infer_global(operator.setitem)
class _Element(AbstractTemplate):  # type: ignore[misc]
    def generic(self, args: Sequence[Numba], kwargs: Numba) -> Numba:
        if not isinstance(args[0], PointerType) or not isinstance(args[1], types.Integer):
            return None
        scalar = SCALARS[lane_dtype(args[0].element)]
        if len(args) == 2:
            return typing.signature(scalar, args[0], types.int64)
        return typing.signature(types.none, args[0], types.int64, scalar)


@imputils.lower_builtin(operator.add, PointerType, types.int64)  # type: ignore[untyped-decorator]
@imputils.lower_builtin(operator.iadd, PointerType, types.int64)  # type: ignore[untyped-decorator]
def _advance(context: Numba, b: Numba, signature: Numba, values: Sequence[Numba]) -> Numba:
    return b.gep(values[0], [values[1]])


@imputils.lower_builtin(operator.getitem, PointerType, types.int64)  # type: ignore[untyped-decorator]
def _read(context: Numba, b: Numba, signature: Numba, values: Sequence[Numba]) -> Numba:
    raw = b.load(b.gep(values[0], [values[1]]), align=1)
    return b.extract_element(loaded(b, splat(b, raw, 1), signature.args[0].element), INT(0))


@imputils.lower_builtin(operator.setitem, PointerType, types.int64, types.Any)  # type: ignore[untyped-decorator]
def _write(context: Numba, b: Numba, signature: Numba, values: Sequence[Numba]) -> Numba:
    _store(b, signature.args[0].element, [splat(b, values[2], 1)], [b.gep(values[0], [values[1]])])
    return context.get_dummy_value()
