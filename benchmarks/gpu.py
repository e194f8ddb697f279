"""The CUDA lane on the GPU that is present: conformance, accuracy, and speed beside torch.

    python -m benchmarks.gpu [--simulate] [--max-cases N] [--repeats N] [STEP ...]

The models are Llamas with random weights, so it needs no network. It exits with 1 if a check fails.
`--simulate` rehearses every step on the CPU at a tiny size; the speeds that it prints then mean nothing.
"""

import argparse
import inspect
import statistics
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
import transformers

from shims import CudaKnobs, LaneShim, Q8MatKind, ShimsError, check, conform, load
from shims.chips.lane.cuda.profiles import PROFILES, detected

STEPS = ("conformance", "accuracy", "speed")
MOST_KL = 1e-2
"""Well above what rounding the weights to 8 bits costs, and far below what a wrong model does."""


class Size(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    groups: int
    vocabulary: int
    prompt: int
    generated: int


TINY = Size(layers=1, hidden=64, inner=96, heads=2, groups=1, vocabulary=128, prompt=8, generated=2)
SMALL = Size(layers=4, hidden=1024, inner=2816, heads=8, groups=2, vocabulary=16384, prompt=160, generated=4)
BILLION = Size(layers=22, hidden=2048, inner=5632, heads=32, groups=4, vocabulary=32000, prompt=512, generated=128)


def saved_llama(size, folder):
    """Its weights are f16, so that both sides can hold them exactly."""
    config = transformers.LlamaConfig(
        num_hidden_layers=size.layers,
        hidden_size=size.hidden,
        intermediate_size=size.inner,
        num_attention_heads=size.heads,
        num_key_value_heads=size.groups,
        vocab_size=size.vocabulary,
        initializer_range=size.hidden**-0.5,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    model.save_pretrained(folder)
    return model, np.random.default_rng(0).integers(size.vocabulary, size=size.prompt + size.generated)


def conformance(lane, max_cases):
    """Its cases run in forked processes, so it comes before this one opens the GPU."""
    passed = True
    for kind in Q8MatKind:
        report = conform(lane(activations=kind), max_cases=max_cases, require_kernels=True, mypy=False, timeout=600)
        accepted = sum(tally.accepted for tally in report.classes.values())
        print(f"{report.chip}: {accepted} cases pass" if report.ok else report, flush=True)
        passed &= report.ok
    return passed


def accuracy(lane, size, folder):
    """Each launch against its bound, and the logits against transformers in f32 on the CPU."""
    model, tokens = saved_llama(size, folder)
    theirs = model.float()(torch.tensor(tokens)[None]).logits[0].double().log_softmax(-1)
    passed = True
    print(f"{'weights':8}{'activations':15}{'launches':10}KL from transformers, weights' rounding included")
    for weights, kind in [("f16", Q8MatKind.DEQUANT), *(("q8_0", kind) for kind in Q8MatKind)]:
        ours, chip = load(folder, weights), lane(activations=kind)
        report = check(ours, chip, tokens=size.prompt, context=2 * len(tokens))
        decoder = ours.decoder(chip, context=len(tokens))
        chunks = [tokens[: size.prompt], *tokens[size.prompt :, None]]
        logits = torch.tensor(np.concatenate([decoder.feed(chunk, all_logits=True) for chunk in chunks]))
        kl = (theirs.exp() * (theirs - logits.double().log_softmax(-1))).sum(-1).mean()
        print(f"{weights:8}{kind:15}{'within' if report.ok else 'BROKEN':10}{kl:.1e}", flush=True)
        if not report.ok:
            print(report)
        if not (close := bool(kl <= MOST_KL)):
            print(f"That KL is not within {MOST_KL}.")
        passed &= report.ok and close
    return passed


def with_ours(decoder, tokens):
    decoder.reset()
    yield decoder.feed(tokens[0])
    yield from map(decoder.feed, tokens[1:])


def with_torch(model, tokens):
    """Like the decoder, it brings each step's logits to the host."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by its version
    cache = {name: transformers.DynamicCache(config=model.config)}
    for chunk in tokens:
        ids = torch.tensor(chunk, device=model.device)[None]
        yield model(ids, **cache, logits_to_keep=1).logits.cpu()


def rates(steps, size):
    """Tokens a second: of the prompt, and of those after it."""
    began = perf_counter()
    next(steps)
    prompted = perf_counter()
    count = sum(1 for _ in steps)
    return size.prompt / (prompted - began), count / (perf_counter() - prompted)


def speed(lane, size, folder, device, repeats, profile):
    model, tokens = saved_llama(size, folder)
    chunks = [tokens[: size.prompt], *tokens[size.prompt :, None]]
    sides, read = {}, {}
    if device:
        sides[f"transformers, eager, f16, {device}"] = partial(with_torch, model.to(device), chunks)
    else:
        print("This build of torch cannot use the GPU, so there is nothing to compare with.")
    for weights, kind in (
        ("f16", "two_pass_int8"),
        ("q8_0", "two_pass_int8"),
        ("q8_0", "int8_act"),
        ("q4_0", "int8_act"),
    ):
        decoder = load(folder, weights).decoder(lane(activations=kind), context=len(tokens))
        name = f"lane, {weights}, {kind}"
        sides[name], read[name] = partial(with_ours, decoder, chunks), decoder.plans["narrow"].memory.weights_read
    _, *rounds = [{name: rates(run(), size) for name, run in sides.items()} for _ in range(1 + repeats)]
    print(f"{'tokens/s: median (least to most)':34}{f'prompt of {size.prompt}':28}{'decode':28}of the bandwidth")
    for name in sides:
        prompt, decode = zip(*(each[name] for each in rounds), strict=True)
        cells = (f"{statistics.median(x):,.0f} ({min(x):,.0f} to {max(x):,.0f})" for x in (prompt, decode))
        share = f"{statistics.median(decode) * read[name] / profile.bandwidth:.0%}" if name in read else ""
        print(f"{name:34}{''.join(f'{cell:28}' for cell in cells)}{share}")


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)}; by default all")
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--max-cases", type=int, metavar="N", help="of conformance, for each class")
    parser.add_argument("--repeats", type=int, default=5, metavar="N")
    options = parser.parse_args(words)
    if set(options.steps) - set(STEPS) or options.repeats < 1:
        parser.error(f"the steps are {', '.join(STEPS)}, and there is at least one repeat")
    steps, simulate = options.steps or STEPS, options.simulate
    profile = PROFILES["rtx3060"] if simulate else detected()
    print(f"{'Simulated' if simulate else 'Found'}: {profile}", flush=True)
    transformers.logging.disable_progress_bar()

    def lane(**knobs):
        return LaneShim(CudaKnobs(chip=profile.name if simulate else "detect", simulate=simulate, **knobs))

    passed = "conformance" not in steps or conformance(lane, options.max_cases)
    with TemporaryDirectory() as folder, torch.no_grad():
        if "accuracy" in steps:
            passed &= accuracy(lane, TINY if simulate else SMALL, Path(folder, "accuracy"))
        if "speed" in steps:
            device = "cpu" if simulate else "cuda" if torch.cuda.is_available() else None
            speed(lane, TINY if simulate else BILLION, Path(folder, "speed"), device, options.repeats, profile)
    return int(not passed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ShimsError as error:
        sys.exit(str(error))
