"""Time from the start of `shims run` to its first token, and its peak memory, with each state of the cache."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHIMS = [sys.executable, "-m", "shims"]


def first_token(options: list[str], tokens: int) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    prompt = ["--ids", "-p", " ".join(map(str, range(100, 100 + tokens)))] if tokens else ["-p", "Why is the sky blue?"]
    start = time.perf_counter()
    run = subprocess.Popen(
        [*SHIMS, "run", *options, "-q", "-n", "32", *prompt], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    assert run.stdout is not None
    run.stdout.read(1)
    seconds = time.perf_counter() - start
    run.stdout.read()
    _, status, usage = os.wait4(run.pid, 0)
    if status:
        raise SystemExit(f"this failed: shims run {' '.join(options)} ...")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--ids", action="store_true", help="the model has no tokenizer")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    options, short = [given.model, *([] if given.model.endswith(".gguf") else ["--weights", "q8_0"])], 8 * given.ids

    def show(name: str, tokens: int, rounds: int) -> None:
        seconds, megabytes = zip(*(first_token(options, tokens) for _ in range(rounds)), strict=True)
        spread = f"{min(seconds):.1f}-{max(seconds):.1f}"
        print(
            f"{name:24} first token after {median(seconds):4.1f} s ({spread}), peak {max(megabytes):.0f} MB", flush=True
        )

    with tempfile.TemporaryDirectory() as os.environ["SHIMS_CACHE"]:
        show("empty", short, 1)
        show("after one run", short, given.rounds)
        subprocess.run([*SHIMS, "warm", *options], check=True, capture_output=True)
        show("after warm", short, given.rounds)
        show("after warm, 500 tokens", 500, given.rounds)
        plan = subprocess.run([*SHIMS, "plan", *options], check=True, capture_output=True, text=True).stdout
    print(next(line for line in plan.splitlines() if line.lstrip().startswith("memory")))


if __name__ == "__main__":
    main()
