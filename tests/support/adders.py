"""The adders of real GPUs, and random ones."""

from numerics import Adder, Arithmetic, Contract
from shims.chips.tensor_core import ADDERS


def gpu(name, operands, accumulator="f32", **changes):
    """With an f16 accumulator, the same groups end in its bits, rounded to nearest."""
    if accumulator == "f16":
        changes = {"rounding": "nearest_even", "result_bits": None, "least_exponent": None, **changes}
    return Arithmetic(
        operands=operands, accumulator=accumulator, adder=ADDERS[name][operands].model_copy(update=changes)
    )


def under(arithmetic, attention=None):
    return Contract(name="test", default=arithmetic, attention=attention)


def random_arithmetic(rng, **fixed):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    terms, accumulator = pick(1, 3, 4, 8, 16, 32), pick("f32", "f32", "f32", "f16", "bf16")
    adder = Adder(
        terms=terms,
        fraction_bits=pick(7, 13, 13, 23, 25, 35),
        result_bits=pick(None, None, 7, 13 if accumulator == "f32" else 5),
        rounding=pick("toward_zero", "toward_zero", "nearest_even"),
        promote_every=pick(None, None, terms, 4 * terms),
        least_exponent=pick(None, None, -133, -20),
    )
    settings = {
        "operands": pick("f16", "bf16", "tf32", "e4m3", "e5m2", "f32"),
        "accumulator": accumulator,
        "rounding": pick("nearest_even", "nearest_even", "toward_zero"),
        "saturate": pick(False, False, True),
        "flush_to_zero": pick(False, False, True),
    }
    return Arithmetic(adder=adder, **settings | fixed)
