"""Launches and scratch for latent attention, absorbed and expanded."""

from dataclasses import replace
from typing import TYPE_CHECKING

from numerics.dtypes import DType
from numerics.errors import ShimsError
from numerics.formats import WeightFormat
from registry import ops
from registry.ir.site import Site
from registry.ir.types import Dim
from registry.ops.latent import LatentAttending
from shims.chips.lane.cuda.kernels import latent
from shims.chips.lane.cuda.kernels.decode import Bundle
from shims.chips.lane.cuda.kernels.rounding import Rounded
from shims.chips.lane.cuda.knobs import CudaKnobs
from shims.chips.lane.cuda.launches import Arguments, Blocks, CudaLaunch, Fixed
from shims.chips.lane.cuda.lower_attention import (
    by_row,
    carved,
    in_tiles,
    partial_bytes,
    rounded_bytes,
    spans_of,
    splits_of,
    tile_words,
)
from shims.chips.lane.cuda.lower_products import routed
from shims.chips.lane.forms import KEY_TILE, GemvForm, Latent, latent_of
from shims.planner.compile.arena import aligned

if TYPE_CHECKING:
    from shims.chips.lane.shim import LaneShim

WEIGHTS = (2, 3)
"""Which operands they are."""


def bundle_of(form: Latent) -> Bundle:
    return Bundle.of(form.heads, form.rank + form.rotated, form.rank)


def _rounded(form: Latent, words: int | None) -> Rounded:
    if words is None:
        raise ShimsError("expanded latent attention needs attention() to name a rounded form")
    return Rounded.of(words, form.plain + form.rotated, form.value)


def areas(op: LatentAttending, lane: "LaneShim[CudaKnobs]") -> list[int]:
    """Bytes of scratch: the keys and the values; or the absorbed queries, the merged results and the partial ones."""
    form = latent_of(op)
    if isinstance(op, ops.ExpandedAttention):
        return rounded_bytes(_rounded(form, tile_words(lane)), form.slots, form.heads)
    vectors = [aligned(4 * form.rows * form.heads * width, 16) for width in (form.rank + form.rotated, form.rank)]
    return [*vectors, partial_bytes(op, form.rank, lane.batch)]


def absorbed(op: ops.LatentAttention, at: Site, lane: "LaneShim[CudaKnobs]") -> list[CudaLaunch]:
    form, rows, (key_weights, value_weights) = latent_of(op), op.type.shape[0], (at.operands[n] for n in WEIGHTS)
    queries, mixed, partial = carved(at, areas(op, lane), DType.F32)
    absorb: Arguments = {
        "queries": at[op.queries],
        "weights": key_weights,
        "format": Fixed(form.key_format),
        "out": queries,
    }
    absorb |= {"heads": form.heads, "plain": form.plain, "rotated": form.rotated, "rank": form.rank}
    attend: Arguments = {
        "queries": queries,
        "keys": at[op.latents],
        "values": at[op.latents],
        "spans": spans_of(op, at),
    }
    attend |= {"groups": 1, "key_width": form.rank + form.rotated, "value_pitch": form.rank + form.rotated}
    attend |= {"scale": float(op.scale), "cap": None, "partial": partial}
    values: Arguments = {"x": mixed, "sharing": 1, "stack": value_weights, "count": form.heads, "chosen": None}
    merged: Arguments = {"out": mixed, "words": Fixed(0)}
    head = GemvForm(form.rows, form.value, form.rank, form.value_format)
    return [
        CudaLaunch(latent.absorb_keys, absorb, (Blocks((rows, form.heads)),), block=128),
        *by_row(attend, rows, form.heads, form.rank, splits_of(op, lane.batch), bundle_of(form), merged),
        routed({**values, "out": at.results[0]}, (rows, form.heads), head, reads=0, per_warp=1),
    ]


def _launches(form: Latent, rows: Dim, rounded: Rounded) -> tuple[CudaLaunch, CudaLaunch, CudaLaunch]:
    """With every argument but the buffers and the scale."""

    def expand(name: str, format: WeightFormat, width: int, room: int) -> CudaLaunch:
        sizes: Arguments = {"rank": form.rank, "rotated": form.rotated, "width": width}
        fixed: Arguments = {"format": Fixed(format), "rounded": Fixed(rounded), "keys": Fixed(name == "keys")}
        blocks, shared = (Blocks((form.heads,)), Blocks((form.slots,), KEY_TILE)), 4 * sum(latent.staged(room))
        return CudaLaunch(latent.expand, {**sizes, **fixed}, blocks, shared=shared, label=f"expand_{name}[{format}]")

    attend: Arguments = {
        "groups": form.heads,
        "key_width": form.plain + form.rotated,
        "value_width": form.value,
        "cap": None,
    }
    return (
        expand("keys", form.key_format, form.plain, rounded.key_room),
        expand("values", form.value_format, form.value, rounded.value_room),
        in_tiles(attend, rows, form.heads, rounded, "attend_expanded"),
    )


def outline(form: Latent) -> tuple[CudaLaunch, CudaLaunch, CudaLaunch]:
    """The launches before they have buffers. Their geometry is the same for f16 as for words."""
    return _launches(form, form.rows, _rounded(form, words=2))


def expanded(op: ops.ExpandedAttention, at: Site, lane: "LaneShim[CudaKnobs]") -> list[CudaLaunch]:
    if (named := lane.latent_launches(form := latent_of(op))) is None:
        raise ShimsError("latent_launches() answered None")
    keys, values = carved(at, areas(op, lane), DType.I32)
    buffers: list[Arguments] = [
        {"latents": at[op.latents], "weights": at.operands[WEIGHTS[0]], "tiles": keys},
        {"latents": at[op.latents], "weights": at.operands[WEIGHTS[1]], "tiles": values},
        {
            "queries": at[op.queries],
            "key_tiles": keys,
            "value_tiles": values,
            "scale": float(op.scale),
            "out": at.results[0],
        },
    ]
    launches = _launches(form, op.type.shape[0], _rounded(form, tile_words(lane)))
    return [
        replace(
            launch,
            arguments={**launch.arguments, **own, "spans": spans_of(op, at)},
            label=getattr(given, "label", given.name),
        )
        for launch, own, given in zip(launches, buffers, named, strict=True)
    ]
