"""Tokens a second that batches of several sizes decode, beside one sequence. The sizes take turns."""

import argparse
from statistics import median

from shims import Decoder, Knobs, LaneShim, Q8MatKind, load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 32


def rate(decoder: Decoder, size: int, tokens: int) -> float:
    prompts = [range(100 * number, 100 * number + PROMPT_TOKENS) for number in range(1, size + 1)]
    for answer in decoder.generate_ids(prompts, tokens, end_ids=()):
        list(answer)
    return decoder.statistics.decode_tokens_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--weights", default="q8_0")
    parser.add_argument("--activations", type=Q8MatKind, choices=list(Q8MatKind), default=Knobs().activations)
    parser.add_argument("--threads", type=int, default=Knobs().threads)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--tokens", type=int, default=64, help="of each answer")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    sizes, context = [1, *options.sizes], PROMPT_TOKENS + options.tokens
    lane = LaneShim(Knobs(activations=options.activations, threads=options.threads), batch=True)
    decoder = load(options.model, options.weights).decoder(lane, context, slots=max(sizes) * context)
    rounds = [[rate(decoder, size, options.tokens) for size in sizes] for _ in range(options.rounds)]
    print(f"{lane.name()}, {options.weights}, threads={options.threads}: medians of {options.rounds} rounds")
    for size, rates in zip(sizes, zip(*rounds, strict=True), strict=True):
        gain = median(ours / one for ours, (one, *_) in zip(rates, rounds, strict=True))
        print(f"batch of {size:2}: {median(rates):5.0f} tokens/s ({min(rates):.0f} to {max(rates):.0f}), {gain:.2f}x")


if __name__ == "__main__":
    main()
