"""Six real models through torch.compile, each in one graph and with no op left to torch, against eager mode.

    python -m benchmarks.torch_models [MODEL ...]

The yardstick is the same model in float64: ours may lie at most `SLACK` times as far from it as eager mode does.
"""

import argparse
import copy
import sys
import time

import torch
import transformers as hf

import shims.torch

SLACK = 8
TEXT = ["The sky is blue because air scatters short waves of light more than long ones.", "Paris is in France."]


def text(source):
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXT, padding=True, return_tensors="pt"))


def image(source):
    return {"pixel_values": torch.nn.functional.interpolate(torch.randn(1, 3, 14, 14), size=224, mode="bicubic")}


def sound(source):
    chirp = torch.sin(torch.linspace(0, 200, 80_000) ** 2).numpy()
    return dict(hf.AutoFeatureExtractor.from_pretrained(source)(chirp, sampling_rate=16_000, return_tensors="pt"))


MODELS = {
    "bert": ("google-bert/bert-base-uncased", hf.AutoModel, text),
    "gpt2": ("openai-community/gpt2", hf.AutoModelForCausalLM, text),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM, text),
    "vit": ("google/vit-base-patch16-224", hf.AutoModelForImageClassification, image),
    "resnet": ("microsoft/resnet-50", hf.AutoModelForImageClassification, image),
    "whisper": ("openai/whisper-tiny", hf.AutoModel, sound),
}


def matches(name):
    source, auto, make_inputs = MODELS[name]
    model, inputs = auto.from_pretrained(source, dtype=torch.float32).eval(), make_inputs(source)
    model = model.encoder if name == "whisper" else model
    began = time.perf_counter()
    ours = torch.compile(model, backend="shims", fullgraph=True)(**inputs)[0]
    seconds, launches = time.perf_counter() - began, shims.torch.plans()[-1].launches
    eager = model(**inputs)[0]
    exact = copy.deepcopy(model).double()(**{k: x.double() if x.is_floating_point() else x for k, x in inputs.items()})[
        0
    ]
    apart, our_error, its_error = (
        (a - b).abs().max().item() for a, b in [(ours, eager), (ours, exact), (eager, exact)]
    )
    emulated = sum(launch.emulated for launch in launches)
    good = our_error <= SLACK * its_error and not emulated
    print(
        f"{name:8}{'ok' if good else 'FAILED':7}off eager by {apart:.1e} in values up to {eager.abs().max():.0f};"
        f" off float64 by {our_error:.1e}, eager {its_error:.1e};"
        f" {len(launches)} launches, {emulated} emulated; first call {seconds:.1f} s",
        flush=True,
    )
    return good


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    names = parser.parse_args().models or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()}")
    torch.manual_seed(0)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    with torch.no_grad():
        results = [matches(name) for name in names]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
