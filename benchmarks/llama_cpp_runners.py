"""llama.cpp and the lane behind one interface, and the kinds of work that they are timed at."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol, TypeAlias

import llama_cpp
import numpy as np

from shims import Buffer, DType, HostDevice, KernelLaunch, Knobs, LaneShim, Pointer, Region, load
from shims.runtime.launches import Arguments
from shims.tools.profile import peaks

PROMPT, DECODE, LONG = 512, 128, 4096
DEEP_DECODE = 32
"""Tokens of one round after a long prompt. The next round goes on from there."""
SEQUENCES, BATCH_PROMPT, BATCH_DECODE = 8, 32, 64
TOKENS: list[int] = np.random.default_rng(0).integers(49152, size=LONG).tolist()
"""Ids that every model here has."""

Timer: TypeAlias = Callable[[], float]
"""Does one round, and gives tokens a second."""


class Runner(Protocol):
    def cached(self) -> int: ...

    def reset(self) -> None: ...

    def feed(self, token_ids: Sequence[int], /) -> object: ...

    def together(self, prompts: list[list[int]], steps: int) -> float:
        """Answer all greedily, and give the tokens a second of the steps after the prompts."""


class Lane:
    def __init__(self, path: Path, knobs: Knobs, context: int, sequences: int) -> None:
        self.decoder = load(path).decoder(LaneShim(knobs, batch=sequences > 1), context, slots=context * sequences)
        self.reset, self.feed = self.decoder.reset, self.decoder.feed

    def cached(self) -> int:
        return self.decoder.position

    def together(self, prompts: list[list[int]], steps: int) -> float:
        for answer in self.decoder.generate_ids(prompts, steps + 1, end_ids=()):
            list(answer)
        return self.decoder.statistics.decode_tokens_per_second


class Peer:
    """llama.cpp through its C interface, as its own benchmark drives it: logits only where they are needed."""

    def __init__(self, path: Path, threads: int, flash: bool, context: int, sequences: int) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = context * sequences, sequences
        settings.n_batch, settings.n_ubatch = LONG, PROMPT
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash)
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self.model or not (made := llama_cpp.llama_init_from_model(self.model, settings)):
            raise RuntimeError(f"llama.cpp could not load {path}")
        self.context, self.batch = made, llama_cpp.llama_batch_init(LONG, 0, 1)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))

    def close(self) -> None:
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def cached(self) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(self.context), 0)) + 1

    def reset(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)

    def feed(self, token_ids: Sequence[int]) -> object:
        tokens = (llama_cpp.llama_token * len(token_ids))(*token_ids)
        self._decode(llama_cpp.llama_batch_get_one(tokens, len(tokens)))
        return llama_cpp.llama_get_logits_ith(self.context, -1)

    def together(self, prompts: list[list[int]], steps: int) -> float:
        self.reset()
        tokens = self._extend(prompts, 0)
        start = time.perf_counter()
        for step in range(steps):
            tokens = self._extend([[token] for token in tokens], len(prompts[0]) + step)
        return len(prompts) * steps / (time.perf_counter() - start)

    def _extend(self, pieces: list[list[int]], position: int) -> list[int]:
        """Feed each sequence its piece, all of one length, and give the likeliest token after each."""
        batch, length = self.batch, len(pieces[0])
        batch.n_tokens = len(pieces) * length
        for row in range(batch.n_tokens):
            sequence, at = divmod(row, length)
            batch.token[row], batch.pos[row], batch.logits[row] = pieces[sequence][at], position + at, at == length - 1
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        self._decode(batch)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), (len(pieces), self.vocabulary))
        return [int(token) for token in logits.argmax(1)]

    def _decode(self, batch: object) -> None:
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")


def _rate(runner: Runner, chunks: Sequence[Sequence[int]], afresh: bool = True) -> float:
    if afresh:
        runner.reset()
    start = time.perf_counter()
    for chunk in chunks:
        runner.feed(chunk)
    return sum(map(len, chunks)) / (time.perf_counter() - start)


def decode(runner: Runner) -> Timer:
    return lambda: _rate(runner, [[token] for token in TOKENS[:DECODE]])


def prompt(runner: Runner) -> Timer:
    return lambda: _rate(runner, [TOKENS[:PROMPT]])


def long_decode(runner: Runner) -> Timer:
    if runner.cached() != LONG:
        _rate(runner, [TOKENS])
    return lambda: _rate(runner, [[token] for token in TOKENS[:DEEP_DECODE]], afresh=False)


def long_prompt(runner: Runner) -> Timer:
    return lambda: _rate(runner, [TOKENS])


def batch(runner: Runner) -> Timer:
    prompts = [TOKENS[number * BATCH_PROMPT :][:BATCH_PROMPT] for number in range(SEQUENCES)]
    runner.together(prompts, 1)
    return lambda: runner.together(prompts, BATCH_DECODE)


@contextmanager
def memory(threads: int) -> Iterator[Timer]:
    """Gives bytes a second, over four passes through more memory than any cache holds."""
    whole = Buffer(Region("memory", peaks.MOST_BYTES), 0, peaks.MOST_BYTES)
    arguments: Arguments = {"data": Pointer(whole, DType.I32), "count": peaks.CHUNK_BYTES // 4}
    with closing(HostDevice(threads)) as device:
        device.allocate(whole.region)
        device.view(whole)[:] = 0  # until they are written, the pages are all one page
        passes = device.bind(4 * [KernelLaunch(peaks.read, arguments, whole.nbytes // peaks.CHUNK_BYTES)])
        yield lambda: 4 * whole.nbytes / sum(device.replay_timed(passes, 1))


@contextmanager
def busy_core() -> Iterator[None]:
    """Another process that takes one core, once it has started."""
    with subprocess.Popen([sys.executable, "-uc", "print()\nwhile True: pass"], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            process.stdout.readline()
            yield
        finally:
            process.kill()
