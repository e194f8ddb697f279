"""Takes MiniLM to a mean-pooled cosine of 0.99 on `integer-npu`, and checks it on sentences that were held out.

The sentences are those of our sample story and of Python's own help topics, padded under an attention mask.
"""

import argparse
import re
import sys
import time
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import shims
import shims.onnx
from shims.cli.progress import on_stderr
from shims.models.workload import sample_text
from shims.samples import read_samples

NAME = "Xenova/all-MiniLM-L6-v2"
WANTED = 0.99
BATCH, LENGTH = 8, 32
SEEN, HELD_OUT = 64, 128
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def sentences(text):
    found = re.findall(r"(?<=[.!?] )[A-Z][A-Za-z,' -]{20,160}[.!?](?= )", " ".join(text.split()))
    return sorted(set(found))


def batches(texts):
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_padding(length=LENGTH)
    tokenizer.enable_truncation(LENGTH)
    encoded = tokenizer.encode_batch(texts)
    return {name: np.array([getattr(each, field) for each in encoded]) for name, field in FIELDS.items()}


def pooled_cosine(outputs, baseline, sample):
    """Of each sentence's embedding, the mean of its real tokens' states."""
    mask = sample["attention_mask"][..., None]
    a, b = ((each["last_hidden_state"] * mask).sum(1) for each in (outputs, baseline))
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aim", type=float, default=0.992, help="what the search is asked for, with a little to spare")
    parser.add_argument("--method", default="minmax")
    parser.add_argument("--seed", type=int, default=0, help="of the split of the sentences")
    parser.add_argument("--html", help="also write the search's page")
    options = parser.parse_args()

    random = np.random.default_rng(options.seed)
    story, manual = (
        random.permutation(sentences(text)).tolist() for text in (sample_text(), " ".join(topics.values()))
    )
    seen, held_out = (
        batches(random.permutation((story[half::2] + manual[half::2])[:count]).tolist())
        for half, count in enumerate([SEEN, HELD_OUT])
    )
    graph = shims.onnx.load(hf_hub_download(NAME, "onnx/model.onnx"), {"batch_size": BATCH, "sequence_length": LENGTH})
    chip, start = shims.IntegerShim(), time.process_time()
    calibration = shims.calibrate(graph, seen, options.method)
    calibrated = time.process_time()
    report = shims.precision(
        graph,
        chip,
        seen,
        calibration=calibration,
        metric=pooled_cosine,
        min_metric=options.aim,
        ranking_limit=4,
        name=NAME,
    )
    print(report, end="\n\n")
    print(f"CPU seconds: {calibrated - start:.0f} to calibrate, {time.process_time() - calibrated:.0f} to search")
    if options.html:
        report.write_html(options.html)

    floats, cosines = shims.plan(graph, shims.LaneShim()), {}
    samples = [sample.inputs for sample in read_samples(held_out, graph)]
    for label, each in ("before", calibration), ("after", report.calibration):
        codes = shims.plan(graph, chip, calibration=each)
        found = np.concatenate([pooled_cosine(codes.run(x), floats.run(x), x) for x in samples])
        cosines[label] = found.mean()
        print(f"{len(found)} held-out sentences, {label} the search: mean {found.mean():.4f}, least {found.min():.4f}")
    return report.ok and cosines["after"] >= WANTED and report.best.multiply_adds.narrow > 0.5


if __name__ == "__main__":
    with on_stderr():
        sys.exit(0 if main() else 1)
