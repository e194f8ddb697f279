"""Time from the start of `shims run` to its first token, and its peak memory, with a cold and a warm kernel cache."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def first_token(model: str, prompt: str, cache: str) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    command = [sys.executable, "-m", "shims", "run", model, "--weights", "q8_0", "-q", "-n", "32", "-p", prompt]
    start = time.perf_counter()
    run = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | {"SHIMS_CACHE": cache}
    )
    assert run.stdout is not None
    run.stdout.read(1)
    seconds = time.perf_counter() - start
    run.stdout.read()
    _, status, usage = os.wait4(run.pid, 0)
    if status:
        raise SystemExit(f"this failed: {' '.join(command[:-1])} ...")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    model = parser.parse_args().model
    short, long = "Why is the sky blue?", "Tell me about light and air. " * 70
    with tempfile.TemporaryDirectory() as cache:
        for name, prompt, rounds in ("cold", short, 1), ("warm", short, 5), ("warm, 500 tokens", long, 5):
            seconds, megabytes = zip(*(first_token(model, prompt, cache) for _ in range(rounds)), strict=True)
            print(f"{name:17} first token after {median(seconds):5.1f} s, peak {max(megabytes):.0f} MB", flush=True)


if __name__ == "__main__":
    main()
