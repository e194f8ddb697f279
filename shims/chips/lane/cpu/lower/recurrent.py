"""Launches for the recurrent ops."""

from registry import ops
from registry.ir import Site
from shims.chips.lane.cpu.kernels import recurrent
from shims.chips.lane.loops import chunks
from shims.runtime.launches import Arguments, KernelLaunch
from shims.vector import LANES


def causal_conv(op: ops.CausalConv, at: Site) -> list[KernelLaunch]:
    _, past, channels = op.state.type.capacity
    parts = chunks(op.x.type.size * (past + 1), channels // (16 * LANES))
    own: Arguments = {"channels": channels, "past": past, "x": at[op.x], "taps": at[op.taps]}
    return [KernelLaunch(recurrent.causal_conv, {**_shared(op, at, parts), **own}, parts)]


def gated_delta(op: ops.GatedDelta, at: Site) -> list[KernelLaunch]:
    _, heads, width, columns = op.state.type.capacity
    parts = chunks(op.values.type.size * width, heads * -(-columns // recurrent.STRIP))
    own: Arguments = {
        "heads": heads,
        "groups": op.keys.type.capacity[1],
        "width": width,
        "columns": columns,
        "queries": at[op.queries],
        "keys": at[op.keys],
        "values": at[op.values],
        "log_decay": at[op.log_decay],
        "rate": at[op.rate],
    }
    return [KernelLaunch(recurrent.gated_delta, {**_shared(op, at, parts), **own}, parts)]


def _shared(op: ops.Recurrent, at: Site, parts: int) -> Arguments:
    return {
        "chunks": parts,
        "rows": op.sequences.type.shape[0],
        "size": op.state.type.capacity[0],
        "sequences": at[op.sequences],
        "positions": at[op.positions],
        "state": at.results[1],
        "out": at.results[0],
    }
