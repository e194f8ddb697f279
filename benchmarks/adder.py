"""How fast matmuls go through a tensor core's adder: `python -m benchmarks.adder`.

Rates are multiply-adds for each second of CPU time, so for one core. Then SmolLM2-135M takes a prompt, beside
transformers in eager f32 on the same cores.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter, process_time

import numpy as np
import torch
import transformers

from numerics import Rounding
from numerics.adder import columns, matmul
from numerics.factors import Factor
from shims import TensorCoreKnobs, TensorCoreShim, load, usable_cores
from shims.models.workload import sample_tokens
from tests.support.adders import gpu

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, TERMS, OUTPUTS = 512, 576, 1536
UNITS = {
    "V100, f16": gpu("v100", "f16"),
    "A100, f16": gpu("a100", "f16"),
    "H100, f16": gpu("h100", "f16"),
    "H100, e4m3": gpu("h100", "e4m3"),
    "H100, f16 accumulator (general path)": gpu("h100", "f16", "f16"),
}


def best(run: Callable[[], object], clock: Callable[[], float], times: int) -> float:
    """After one run that compiles, and lays out the weights."""
    seconds = []
    for _ in range(1 + times):
        began = clock()
        run()
        seconds.append(clock() - began)
    return min(seconds[1:])


def main() -> None:
    random = np.random.default_rng(0)
    for label, arithmetic in UNITS.items():
        to = Rounding(arithmetic.operands)
        x, weight = (Factor.plain(random.standard_normal((rows, TERMS)), to) for rows in (TOKENS, OUTPUTS))
        seconds = best(partial(matmul, x, columns(weight), arithmetic), process_time, 5)
        print(f"{label:<40}{TOKENS * TERMS * OUTPUTS / seconds / 1e9:5.1f} G multiply-adds a second", flush=True)

    model = load(NAME)
    tokens = sample_tokens(model, TOKENS)
    torch.set_num_threads(usable_cores())
    llama = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation="eager")
    with torch.inference_mode():
        peer = best(partial(llama.eval(), torch.tensor([list(tokens)])), perf_counter, 2)
    print(f"{'transformers':<40}{peer:5.1f} s for {TOKENS} tokens, with logits for each", flush=True)
    for operands in "f16", "e4m3", "mxfp4":
        decoder = model.decoder(TensorCoreShim(TensorCoreKnobs(operands=operands)), TOKENS)
        seconds = best(
            lambda decoder=decoder: (decoder.reset(), decoder.feed(tokens, all_logits=True)), perf_counter, 1
        )
        print(f"{f'tensor-core, {operands}':<40}{seconds:5.1f} s, {peer / seconds:.2f} of its speed", flush=True)


if __name__ == "__main__":
    main()
