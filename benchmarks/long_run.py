"""Resident memory while one decoder generates 10,000 tokens. It needs Linux."""

import argparse
import os
from pathlib import Path

from shims import LaneShim, load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS, TOKENS = 5, 2000


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    source = parser.parse_args().model
    decoder, total = load(source, None if source.endswith(".gguf") else "q8_0").decoder(LaneShim(), context=2048), 0
    for seed in range(ANSWERS):
        total += sum(1 for _ in decoder.generate_ids([1, 2, 3], TOKENS, end_ids=(), temperature=0.8, seed=seed))
        print(f"after {total:6,} tokens: {resident_megabytes():.1f} MB", flush=True)


if __name__ == "__main__":
    main()
