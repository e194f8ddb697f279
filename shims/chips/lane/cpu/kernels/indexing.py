"""Gather and scatter. Every index is checked before it is used."""

from shims.chips.lane.cpu.kernels.dot_products import WIDEST_BLOCK
from shims.chips.lane.cpu.kernels.strided import Sizes, elements, offset, share
from shims.chips.lane.cpu.kernels.weights import decode_block
from shims.chips.lane.cpu.layouts import BLOCK, PackedFormat
from shims.vector import F32, LANES, OUT_OF_RANGE, Ptr, Routine, gather, load_some, routine, stack, store_some


@routine
def all_below(index: Ptr, count: int, size: int) -> bool:
    inside = True
    for at in range(count):
        inside &= 0 <= index[at] < size
    return inside


@routine
def copy(source: Ptr, out: Ptr, count: int) -> None:
    for at in range(0, count, LANES):
        store_some(out + at, load_some(source + at, count - at), count - at)


@routine
def plain_row(table: Ptr, row: int, pitch: int, format: PackedFormat, out: Ptr, width: int) -> None:
    copy(table + row * pitch, out, width)


@routine
def interleaved_row(table: Ptr, row: int, pitch: int, format: PackedFormat, out: Ptr, width: int) -> None:
    lanes = format.lanes
    lane = table + (row - row % lanes) * pitch + row % lanes
    for at in range(0, width, LANES):
        store_some(out + at, gather(lane + at * lanes, lanes, width - at), width - at)


@routine
def decoded_row(table: Ptr, row: int, pitch: int, format: PackedFormat, out: Ptr, width: int) -> None:
    lanes = format.lanes
    decoded = stack(F32, WIDEST_BLOCK)
    for block in range(width // BLOCK):
        decode_block(table + (row - row % lanes) * pitch, block, format, decoded)
        interleaved_row(decoded, row % lanes, 0, format, out + block * BLOCK, BLOCK)


@routine
def gather_rows(
    chunk: int,
    chunks: int,
    shape: Sizes,
    index: Ptr,
    strides: Sizes,
    table: Ptr,
    size: int,
    pitch: int,
    format: PackedFormat,
    out: Ptr,
    width: int,
    read: Routine,
) -> int:
    first, stop = share(chunk, chunks, elements(shape))
    for number in range(first, stop):
        at = offset(number, shape, strides)
        if not all_below(index + at, 1, size):
            return OUT_OF_RANGE
        read(table, index[at] + 0, pitch, format, out + at * width, width)
    return 0


@routine
def scatter_rows(chunk: int, index: Ptr, count: int, rows: Ptr, target: Ptr, size: int, width: int) -> int:
    """One chunk, so that the last of two equal indices wins. It writes all the rows or none."""
    if not all_below(index, count, size):
        return OUT_OF_RANGE
    for row in range(count):
        copy(rows + row * width, target + index[row] * width, width)
    return 0


@routine
def last_row(chunk: int, x: Ptr, rows: int, out: Ptr, width: int) -> None:
    copy(x + (rows - 1) * width, out, width)
