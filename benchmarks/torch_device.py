"""The lane as a torch device against torch's CPU, both eager: one small op, greedy decoding, and memory.

python benchmarks/torch_device.py [--model ID] [--tokens 32] [--rounds 5] [--encoders]
"""

import argparse
import copy
import statistics
import time

import torch
import transformers

from shims import LaneShim
from shims.torch import register_device

DEVICES = "cpu", "lane"
QUESTION = "Why is the sky blue?"


def spread(values, unit):
    return f"{statistics.median(values):8.2f} {unit} ({min(values):.2f} to {max(values):.2f})"


def small_ops(rounds, calls=2000):
    ops = {
        "x + y": lambda x, y: x + y,
        "x * 0.5": lambda x, y: x * 0.5,
        "x.add_(y)": lambda x, y: x.add_(y),
        "x @ y.T": lambda x, y: x @ y.T,
        "softmax": lambda x, y: x.softmax(-1),
    }
    print("One cached op on 4 x 64 values")
    for name, op in ops.items():
        times = {device: [] for device in DEVICES}
        for _ in range(rounds):
            for device in DEVICES:
                x, y = torch.ones(2, 4, 64).to(device)
                op(x, y)
                began = time.perf_counter()
                for _ in range(calls):
                    op(x, y)
                times[device].append((time.perf_counter() - began) / calls * 1e6)
        print(f"  {name:10}", *(f"{device} {spread(times[device], 'us')}" for device in DEVICES))


class Clock:
    """A streamer for `generate`. It is given the prompt, and then each token."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        self.rate = (len(self.times) - 2) / (self.times[-1] - self.times[1])


def decoding(name, tokens, rounds):
    """Each round's prompt is longer than all that came before, so every token meets shapes that have no plan yet."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    models = {"cpu": model, "lane": copy.deepcopy(model).to("lane")}
    chat = [{"role": "user", "content": QUESTION}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]

    def generate(device, prompt, count):
        clock, ids = Clock(), prompt.to(device)
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "streamer": clock}
        return models[device].generate(ids, attention_mask=torch.ones_like(ids), **options).cpu(), clock.rate

    for device in DEVICES:
        generate(device, prompt[:, :-4], 3)
    rates, agree = {device: [] for device in DEVICES}, True
    for _ in range(rounds):
        texts = {}
        for device in DEVICES:
            texts[device], rate = generate(device, prompt, tokens)
            rates[device].append(rate)
        agree &= torch.equal(*texts.values())
        prompt = texts["cpu"]
    print(f"Greedy decoding of {name} in f32, {rounds} x {tokens} tokens, on {torch.get_num_threads()} threads")
    for device in DEVICES:
        print(f"  {device:10}", spread(rates[device], "tokens/s"))
    print("  ratio     ", spread([ours / theirs for theirs, ours in zip(*rates.values(), strict=True)], "x"))
    print(f"  the same tokens: {agree}; fallbacks: {len(torch.lane.report())}")
    return agree


@torch.no_grad()
def encoders(rounds):
    cases = [
        (transformers.AutoModel, "google-bert/bert-base-uncased", torch.randint(1000, 20000, (1, 128))),
        (transformers.AutoModelForImageClassification, "microsoft/resnet-50", torch.randn(1, 3, 224, 224)),
    ]
    for kind, name, x in cases:
        model = kind.from_pretrained(name).eval()
        models, times = {"cpu": model, "lane": copy.deepcopy(model).to("lane")}, {device: [] for device in DEVICES}
        theirs, ours = (models[device](x.to(device))[0].cpu() for device in DEVICES)
        for _ in range(rounds):
            for device in DEVICES:
                began = time.perf_counter()
                models[device](x.to(device))
                times[device].append((time.perf_counter() - began) * 1e3)
        print(f"{name}: differs by at most {(ours - theirs).abs().max():.1e} in values up to {theirs.abs().max():.1f}")
        print(*(f"  {device} {spread(times[device], 'ms')}" for device in DEVICES))


def memory(count=10_000):
    before = torch.lane.memory_allocated()
    for size in range(count):
        torch.empty(size * 16, device="lane")
    print(f"Bytes allocated before and after {count:,} allocations: {before:,} and {torch.lane.memory_allocated():,}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--encoders", action="store_true", help="BERT and ResNet-50, in place of decoding")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    register_device(LaneShim())
    small_ops(options.rounds)
    memory()
    if options.encoders:
        encoders(options.rounds)
    elif not decoding(options.model, options.tokens, options.rounds):
        raise SystemExit("the tokens differ")


if __name__ == "__main__":
    main()
