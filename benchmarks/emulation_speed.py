"""Paper chips beside transformers in eager f32, on one prompt: `python -m benchmarks.emulation_speed`.

Each side gives the logits of every token, with its weights loaded already. They take turns, on every core.
"""

import argparse
from collections.abc import Callable
from statistics import median
from time import perf_counter, sleep

import torch
import transformers

from shims import Contract, Model, Shim, TensorCoreKnobs, TensorCoreShim, load
from shims.models.workload import sample_tokens
from tests.support.paper import Foreign, Paper

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, CONTEXT = 512, 2048
CHIPS: dict[str, Callable[[], Shim]] = {
    "f32": lambda: Paper(Contract(name="F32")),
    "foreign": Foreign,
    "h100 f16": lambda: TensorCoreShim(TensorCoreKnobs(gpu="h100", operands="f16")),
    "h100 e4m3": lambda: TensorCoreShim(TensorCoreKnobs(gpu="h100", operands="e4m3")),
    "h100 mxfp4": lambda: TensorCoreShim(TensorCoreKnobs(gpu="h100", operands="mxfp4")),
}


def seconds(run: Callable[[], object]) -> float:
    sleep(0.3)  # the other side's threads spin for a while
    began = perf_counter()
    run()
    return perf_counter() - began


def race(label: str, model: Model, peer: torch.nn.Module, rounds: int) -> None:
    tokens, decoder = sample_tokens(model, TOKENS, 0), model.decoder(CHIPS[label](), CONTEXT)

    def ours() -> None:
        decoder.reset()
        decoder.feed(tokens, all_logits=True)

    def theirs() -> None:
        with torch.inference_mode():
            peer(torch.tensor(tokens).long()[None])

    first = seconds(ours)
    theirs()
    times = [(seconds(ours), seconds(theirs)) for _ in range(rounds)]
    mine, peers = map(median, zip(*times, strict=True))
    ratio = median(b / a for a, b in times)
    token = min(seconds(lambda: decoder.feed([1])) for _ in range(3))
    line = f"{mine:5.2f} s, transformers {peers:4.2f} s: {ratio:.2f} of its speed"
    print(f"{label:<12}{line}. The first prompt {first:.1f} s, one more token {token:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.emulation_speed", description=__doc__)
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=list(CHIPS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model, peer = load(NAME), transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    for label in args.chips:
        race(label, model, peer, args.rounds)


if __name__ == "__main__":
    main()
