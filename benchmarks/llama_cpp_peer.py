"""The lane beside a native llama.cpp: the same GGUF files, tokens and threads, in alternating rounds.

Run it with `make bench`, with nothing else running. It exits with 1 if a ratio misses its target.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Literal, Protocol

import llama_cpp
import numpy as np

from benchmarks.make_gguf import make_gguf
from shims import Knobs, LaneShim, load
from shims.target import host

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, PROMPT, DECODE = 2048, 512, 128
TARGETS = {
    ("q8_0", "decode", "two_pass_int8"): 1.2,
    ("q4_0", "decode", "two_pass_int8"): 1.2,
    ("q8_0", "prompt", "int8_act"): 1.2,
    ("q4_0", "prompt", "int8_act"): 1.2,
    ("q8_0", "prompt", "two_pass_int8"): 1.0,
}


class Runner(Protocol):
    def reset(self) -> None: ...

    def feed(self, token_ids: Sequence[int], /) -> object: ...


class Peer:
    """llama.cpp through its C interface, as its own benchmark drives it: the last token's logits only."""

    def __init__(self, path: Path, threads: int, flash: bool) -> None:
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash, "verbose": False}
        self.model = llama_cpp.Llama(str(path), n_ctx=CONTEXT, n_batch=PROMPT, n_ubatch=PROMPT, **options)

    def reset(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.model.ctx), False)

    def feed(self, token_ids: Sequence[int]) -> object:
        tokens = (llama_cpp.llama_token * len(token_ids))(*token_ids)
        if llama_cpp.llama_decode(self.model.ctx, llama_cpp.llama_batch_get_one(tokens, len(tokens))):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.model.ctx, -1), (self.model.n_vocab(),))


def rate(runner: Runner, chunks: Sequence[Sequence[int]]) -> float:
    """Tokens a second, from an empty cache."""
    runner.reset()
    time.sleep(0.2)  # until the last runner's threads have stopped spinning
    start = time.perf_counter()
    for chunk in chunks:
        runner.feed(chunk)
    return sum(map(len, chunks)) / (time.perf_counter() - start)


def alternating(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """The first round warms up, and is dropped."""
    results = [{name: timer() for name, timer in timers.items()} for _ in range(rounds + 1)]
    return {name: [result[name] for result in results[1:]] for name in timers}


def spread(rates: list[float]) -> str:
    return f"{median(rates):.0f} ({min(rates):.0f}-{max(rates):.0f})"


def compare(format: Literal["q8_0", "q4_0"], folder: Path, threads: int, rounds: int) -> bool:
    """Print this format's rows, and say whether all meet their targets."""
    path = folder / f"smollm2-135m-{format}.gguf"
    model = load(path if path.exists() else make_gguf(MODEL, format, path))
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=PROMPT).tolist()
    peers: dict[str, Runner] = {f"flash {flash}": Peer(path, threads, flash) for flash in (False, True)}
    ours: dict[str, Runner] = {
        kind: model.decoder(LaneShim(Knobs(activations=kind, threads=threads)), CONTEXT)
        for kind in ("two_pass_int8", "int8_act")
    }
    met = True
    for work, chunks in ("decode", [[token] for token in tokens[:DECODE]]), ("prompt", [tokens]):
        rates = alternating({name: partial(rate, runner, chunks) for name, runner in (peers | ours).items()}, rounds)
        peer = max((rates[name] for name in peers), key=median)
        for kind in ours:
            ratio, target = median(rates[kind]) / median(peer), TARGETS.get((format, work, kind))
            met &= ratio >= (target or 0)
            cells = format.upper(), work, f"`{kind}`", spread(rates[kind]), spread(peer), f"{ratio:.2f}", target or ""
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=Knobs().threads)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path("build/gguf"), help="where the GGUF files are kept")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"{host().name}, {options.threads} threads, llama-cpp-python {llama_cpp.__version__}")
    print(llama_cpp.llama_print_system_info().decode())
    print(f"tokens/s: the median of {options.rounds} rounds (least-most); llama.cpp at its better attention setting\n")
    print("| Weights | Work | `activations` | Lane | llama.cpp | Ratio | Target |\n|---|---|---|---|---|---|---|")
    met = [compare(format, options.folder, options.threads, options.rounds) for format in ("q8_0", "q4_0")]
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
