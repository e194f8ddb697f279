"""Matmuls whose arithmetic `probe` is not told."""

from numerics import Rounding
from numerics.adder import Factor, matmul
from shims import Adder, Arithmetic

A100 = Adder(terms=8, fraction_bits=24)
H100 = Adder(terms=16, fraction_bits=25)
ADA_FP8 = Adder(terms=16, fraction_bits=13, result_bits=13)
H100_FP8 = Adder(terms=32, fraction_bits=13, result_bits=13)
GPUS = [
    ("v100", "f16", Adder(terms=4, fraction_bits=23)),
    *((gpu, operands, A100) for gpu in ("a100", "ada") for operands in ("f16", "bf16")),
    *((gpu, "tf32", Adder(terms=4, fraction_bits=24)) for gpu in ("a100", "ada")),
    *(("h100", operands, H100) for operands in ("f16", "bf16")),
    ("h100", "tf32", Adder(terms=8, fraction_bits=25)),
    *(("ada", operands, ADA_FP8) for operands in ("e4m3", "e5m2")),
    *(("h100", operands, H100_FP8) for operands in ("e4m3", "e5m2")),
]


def hidden(arithmetic: Arithmetic):
    """As `arithmetic.dot` on every row and column, but many times faster."""
    operands, result = (Rounding.of(arithmetic, dtype) for dtype in (arithmetic.operands, arithmetic.result))
    return lambda a, b: result(matmul(Factor.plain(a, operands), Factor.plain(b.T, operands), arithmetic))


def parameters(arithmetic: Arithmetic):
    """Of its adder, with the default of `result_bits` filled in."""
    adder = arithmetic.adder
    bits = adder.result_bits or arithmetic.accumulator.floats.fraction_bits
    return adder.terms, adder.fraction_bits, bits, adder.rounding, adder.promote_every
