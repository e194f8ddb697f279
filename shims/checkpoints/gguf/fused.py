"""Matrices that the converter stores one above another, taken apart. Each part keeps its stored format."""

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise

from numerics import Tensor
from shims.checkpoints.gguf.config import Settings, attention_shape

_FUSED = re.compile(r"(?P<block>blk\.[0-9]+)\.(?P<module>attn_qkv|attn_qkv_gate|ssm_beta_alpha)\.(?P<kind>weight|bias)")


def unfused(s: Settings, stored: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in stored.items():
        match = _FUSED.fullmatch(name)
        # In a gated delta layer, which has no attn_output, attn_qkv is one matrix of the model's.
        if not match or (match["module"] == "attn_qkv" and f"{match['block']}.attn_output.weight" not in stored):
            yield name, tensor
            continue
        first, later = _parts(s, match["module"])
        if len(tensor.shape) not in (1, 2) or (rest := tensor.shape[0] - sum(later.values())) <= 0:
            raise s.error(f"tensor {name!r} of shape {tensor.shape} cannot hold {', '.join([first, *later])}")
        sizes = {first: rest, **later}
        for part, (start, stop) in zip(sizes, pairwise(accumulate(sizes.values(), initial=0)), strict=True):
            yield f"{match['block']}.{part}.{match['kind']}", _between(tensor, start, stop)


def _parts(s: Settings, module: str) -> tuple[str, dict[str, int]]:
    """The first part, which has the rows that are left over, and the rows of each later one."""
    if module == "attn_qkv_gate":
        return "attn_qkv", {"attn_gate": s.size("ssm.inner_size")}
    if module == "ssm_beta_alpha":
        return "ssm_beta", {"ssm_alpha": s.size("ssm.time_step_rank")}
    _, key_heads, width, _ = attention_shape(s)
    return "attn_q", dict.fromkeys(("attn_k", "attn_v"), key_heads * width)


def _between(tensor: Tensor, start: int, stop: int) -> Tensor:
    if len(tensor.shape) == 2:
        return tensor.between(start, stop)
    return Tensor.computed((stop - start,), tensor.dtype, lambda: tensor.values()[start:stop])
