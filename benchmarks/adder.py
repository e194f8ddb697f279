"""How fast matmuls go through a tensor core's adder: `python -m benchmarks.adder`.

Rates are multiply-adds for each second of CPU time, so for one core.
"""

from functools import partial
from time import process_time
from timeit import repeat

import numpy as np

from numerics import Rounding
from numerics.adder import columns, matmul
from numerics.factors import Factor
from tests.support.adders import gpu

TOKENS, TERMS, OUTPUTS = 512, 576, 1536
UNITS = {
    "V100, f16": gpu("v100", "f16"),
    "A100, f16": gpu("a100", "f16"),
    "H100, f16": gpu("h100", "f16"),
    "H100, e4m3": gpu("h100", "e4m3"),
    "H100, f16 accumulator (general path)": gpu("h100", "f16", "f16"),
}


def main() -> None:
    random = np.random.default_rng(0)
    for label, arithmetic in UNITS.items():
        to = Rounding(arithmetic.operands)
        x, weight = (Factor.plain(random.standard_normal((rows, TERMS)), to) for rows in (TOKENS, OUTPUTS))
        seconds = min(repeat(partial(matmul, x, columns(weight), arithmetic), timer=process_time, number=1, repeat=6))
        print(f"{label:<40}{TOKENS * TERMS * OUTPUTS / seconds / 1e9:5.1f} G multiply-adds a second", flush=True)


if __name__ == "__main__":
    main()
