"""The lane beside a native llama.cpp: the same GGUF files, tokens and threads, in alternating rounds.

Run it with `make bench`, with nothing else running. It exits with 1 if a row misses its target.
"""

import argparse
import json
import logging
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import NamedTuple

import llama_cpp

from benchmarks import llama_cpp_runners as runners
from benchmarks.gguf_files import Format, Size, model_file
from benchmarks.llama_cpp_runners import Lane, Peer, Runner, Timer
from numerics.files import replacing
from shims import Knobs
from shims.target import EXTENSIONS, target

DEFAULT, ONE_WORD = "two_pass_int8", "int8_act"
WORK = {
    "decode": runners.decode,
    "prompt": runners.prompt,
    "long-decode": runners.long_decode,
    "long-prompt": runners.long_prompt,
    "batch": runners.batch,
    "contended": runners.decode,
}
ENOUGH_BANDWIDTH = 0.9
"""A small model's decoding also meets its target if it reads its weights at this share of the memory's rate."""


class Row(NamedTuple):
    size: Size
    format: Format
    work: str
    activations: str
    target: float | None

    def __str__(self) -> str:
        return f"{self.size} {self.format} {self.work} {self.activations}"

    @property
    def setup(self) -> tuple[Size, Format, str]:
        """Neighbouring rows with the same one share their loaded models."""
        return self.size, self.format, "plain" if self.work in ("decode", "prompt") else self.work.partition("-")[0]


def table() -> Iterator[Row]:
    for size in "135M", "360M":
        for format in "q8_0", "q4_0", "q4_k_m":
            yield Row(size, format, "decode", DEFAULT, 1.5)
            yield Row(size, format, "prompt", ONE_WORD, 1.6)
            yield Row(size, format, "prompt", DEFAULT, 1.3 if format == "q8_0" else 1.0)
    yield Row("1B", "q4_k_m", "decode", DEFAULT, 1.1)
    yield Row("1B", "q4_k_m", "prompt", ONE_WORD, 1.1)
    yield Row("1B", "q4_k_m", "prompt", DEFAULT, None)
    yield Row("135M", "q8_0", "long-prompt", ONE_WORD, 1.3)
    yield Row("135M", "q8_0", "long-decode", DEFAULT, 1.3)
    yield Row("135M", "q8_0", "batch", ONE_WORD, 1.3)
    yield Row("135M", "q8_0", "contended", DEFAULT, 0.8)


class Result(NamedTuple):
    """Each round's tokens a second."""

    row: Row
    ours: list[float]
    peer: list[float]
    peer_setting: str
    weight_bytes: int
    """What the lane reads for a token."""
    bandwidth: list[float]
    """Bytes a second that a kernel that only reads got in each round of decoding."""

    @property
    def bandwidth_share(self) -> float | None:
        return median(self.ours) * self.weight_bytes / median(self.bandwidth) if self.bandwidth else None

    @property
    def ratio(self) -> float | None:
        return median(self.ours) / median(self.peer) if self.ours and self.peer else None

    @property
    def met(self) -> bool | None:
        """`None` without a target, or without both sides."""
        if self.ratio is None or self.row.target is None:
            return None
        return self.ratio >= self.row.target or (
            self.row.size != "1B" and (self.bandwidth_share or 0) >= ENOUGH_BANDWIDTH
        )

    def __str__(self) -> str:
        size, format, work, activations, target = self.row
        rates = [f"{median(r):.0f} ({min(r):.0f}-{max(r):.0f})" if r else "" for r in (self.ours, self.peer)]
        ratio = self.ratio and f"{self.ratio:.2f}"
        share = self.bandwidth and f"{self.bandwidth_share:.0%} of {median(self.bandwidth) / 1e9:.0f} GB/s"
        verdict = f"{target}, missed" if self.met is False else target
        cells = size, format.upper(), work, f"`{activations}`", *rates, self.peer_setting, ratio, share, verdict
        return f"| {' | '.join(str(cell or '') for cell in cells)} |"

    def as_json(self) -> dict[str, object]:
        figures = {name: getattr(self, name) for name in (*self._fields[1:], "bandwidth_share", "ratio", "met")}
        return self.row._asdict() | figures


def alternating(timers: dict[str, Timer], rounds: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(0.1)  # until the last runner's threads have stopped spinning
            rates[name].append(timer())
    return rates


def compare(rows: list[Row], options: argparse.Namespace) -> Iterator[Result]:
    """Rows of one setup. On a contended machine, the peer is the lane's own single thread."""
    size, format, kind = rows[0].setup
    path, knobs = model_file(options.folder, size, format), partial(Knobs, isa=options.isa)
    long = runners.LONG + runners.DEEP_DECODE * options.rounds
    room = {"batch": (256, runners.SEQUENCES), "long": (long, 1)}.get(kind, (2048, 1))
    with ExitStack() as stack:
        kinds = () if options.only == "peer" else dict.fromkeys(row.activations for row in rows)
        ours = {name: Lane(path, knobs(activations=name, threads=options.threads), *room) for name in kinds}
        peers: dict[str, Runner] = {}
        if kind == "contended":
            peers["one thread"] = Lane(path, knobs(threads=1), *room)
        elif options.only != "ours":
            for name, flash in ("plain", False), ("flash", True):
                peers[name] = stack.enter_context(closing(Peer(path, options.threads, flash, *room)))
        for runner in (peers | ours).values():  # warm them up
            runner.feed(runners.TOKENS[:32])
            runner.feed(runners.TOKENS[:1])
        for _, alike in groupby(rows, lambda row: row.work):
            yield from race(list(alike), ours, peers, options)


def race(rows: list[Row], ours: dict[str, Lane], peers: dict[str, Runner], options: argparse.Namespace) -> list[Result]:
    """Rows of one kind of work."""
    work, wanted = rows[0].work, {row.activations for row in rows}
    timers = {name: WORK[work](runner) for name, runner in (peers | ours).items() if name in peers or name in wanted}
    with ExitStack() as stack:
        if work == "decode" and ours:
            timers["memory"] = stack.enter_context(runners.memory(options.threads))
        if work == "contended":
            stack.enter_context(runners.busy_core())
        rates = defaultdict(list, alternating(timers, options.rounds))
    best = max(peers, key=lambda name: median(rates[name]), default="")
    weight_bytes = max((lane.decoder.plans["narrow"].memory.weights_read for lane in ours.values()), default=0)
    return [Result(row, rates[row.activations], rates[best], best, weight_bytes, rates["memory"]) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=re.compile, default="", help="a pattern to find in '135M q8_0 prompt int8_act'")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=Knobs().threads)
    parser.add_argument("--isa", choices=["auto", *EXTENSIONS], default="auto", help="the lane's instruction set")
    parser.add_argument("--only", choices=["ours", "peer"], help="time one side alone")
    parser.add_argument("--folder", type=Path, default=Path("build/gguf"), help="where the GGUF files are kept")
    parser.add_argument("--json", type=Path, help="write every round's figures here")
    options = parser.parse_args()
    if not (rows := [row for row in table() if options.rows.search(str(row))]) or options.rounds < 1:
        parser.error("give at least one round, and one of these rows:\n" + "\n".join(map(str, table())))
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    machine = {
        "cpu": target(options.isa).name,
        "threads": options.threads,
        "llama_cpp_python": llama_cpp.__version__,
        "llama_cpp_build": llama_cpp.llama_print_system_info().decode(),
    }
    print(*(f"{name}: {value}" for name, value in machine.items()), sep="\n")
    print(
        f"\ntokens/s: the median of {options.rounds} rounds (least-most); llama.cpp at its better attention setting\n"
    )
    print("| Model | Weights | Work | `activations` | Lane | Peer | Its setting | Ratio | Of bandwidth | Target |")
    print("|---" * 10 + "|")
    results = []
    for _, alike in groupby(rows, lambda row: row.setup):
        for result in compare(list(alike), options):
            print(result, flush=True)
            results.append(result)
    if options.json:
        with replacing(options.json) as file:
            report = {"version": 1, **machine, "rows": [result.as_json() for result in results]}
            file.write(json.dumps(report, indent=1).encode())
    raise SystemExit(1 if any(result.met is False for result in results) else 0)


if __name__ == "__main__":
    main()
