"""Rules around attention and its KV cache."""

from registry.ir import ClassId
from registry.ops import Attention, DecodeAttention, Op, PrefillAttention, Rotate, RotateWrite, Scatter
from registry.rewrites.graph import RuleGraph
from registry.rewrites.rule import Rewrite, rule


@rule(ClassId.ROTATE_WRITE, on=Attention)
def rotate_write(op: Op, g: RuleGraph) -> Rewrite:
    """rotate(q), key_cache[slots] = rotate(k), value_cache[slots] = v"""
    match op:
        case Attention(
            Rotate(q, cos, sin),
            Scatter(key_cache, slots, Rotate(k, k_cos, k_sin)),
            Scatter(value_cache, v_slots, v),
        ) if (cos, sin, slots) == (k_cos, k_sin, v_slots) and op.keys is not op.values:
            fused = RotateWrite(q, k, v, cos, sin, key_cache, value_cache, slots)
            return dict(zip((op.queries, op.keys, op.values), fused.results, strict=True))
    return None


@rule(ClassId.DECODE_ATTENTION, on=Attention)
def decode_attention(op: Op, g: RuleGraph) -> Rewrite:
    """attention, split over the cache"""
    match op:
        case Attention(queries, keys, values, start, stop, scale, cap):
            return DecodeAttention(queries, keys, values, start, stop, scale, cap)
    return None


@rule(ClassId.PREFILL_ATTENTION, on=Attention)
def prefill_attention(op: Op, g: RuleGraph) -> Rewrite:
    """attention, in tiles of queries and keys"""
    match op:
        case Attention(queries, keys, values, start, stop, scale, cap):
            return PrefillAttention(queries, keys, values, start, stop, scale, cap)
    return None
