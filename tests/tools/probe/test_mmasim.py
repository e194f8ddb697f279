"""GPUs' instructions as the mmasim package models them."""

import numpy as np
import pytest
import torch
from mmasim.nv_ptx import MMA, WGMMA

from shims import probe
from tests.support.sampling import sampled
from tests.tools.probe.hidden import GPUS

TORCH = {"f16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def instruction(gpu, operands):
    k = {"tf32": 8, "e4m3": 32, "e5m2": 32}.get(operands, 16)
    types = f"f32.{operands}.{operands}"
    if gpu == "h100":
        return WGMMA("Hopper", f"m64n8k{k}.{types}")
    if gpu == "v100":
        return MMA("Volta", f"m8n8k4.{types}.f32")
    return MMA({"a100": "Ampere", "ada": "Ada Lovelace"}[gpu], f"m16n8k{k}.{types}.f32")


def simulated(gpu, operands):
    """A chain of the instruction. For speed it skips each 32 terms that are all zero, which would change no sum."""
    unit = instruction(gpu, operands)

    def matmul(a, b):
        used = np.repeat(a.reshape(len(a), -1, 32).any(axis=(0, 2)), 32)
        used[:32] = True
        left, right = (torch.from_numpy(x).to(TORCH.get(operands, torch.float32)) for x in (a[:, used], b[used]))
        return unit(left, right, torch.zeros(len(a), b.shape[1]))

    return matmul


@pytest.mark.parametrize(("gpu", "operands", "adder"), sampled(GPUS, [7]), ids=[" ".join(each[:2]) for each in GPUS])
def test_an_instruction_is_recovered(gpu, operands, adder):
    report = probe(simulated(gpu, operands), operands)
    assert (report.fit, report.notes, report.arithmetic.operands) == ("exact", (), operands), report
    assert report.arithmetic.adder.model_copy(update={"least_exponent": None}) == adder, report
