"""MiniLM from its ONNX files, on the lane beside onnxruntime with as many threads.

python -m benchmarks.onnx_peer [--model f32|int8] [--shape 1x128] [--rounds N] [--threads N]

The two take turns. Each turn begins with a pause, in which the other's threads stop spinning, and an untimed run.
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from shims import Knobs, LaneShim
from shims.onnx import Backend

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FILES = {"f32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
SHAPES = "1x16", "1x128", "8x128"
PAUSE, TURN = 0.3, 0.15
"""Seconds."""


def sentences(shape):
    size = tuple(map(int, shape.split("x")))
    ids = np.random.default_rng(0).integers(1000, 30000, size)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def turn(run):
    """The median time of a run, in milliseconds."""
    time.sleep(PAUSE)
    run()
    times = []
    while sum(times) < TURN or len(times) < 2:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def spread(times):
    return f"{statistics.median(times):8.2f} ({min(times):.2f}-{max(times):.2f})".ljust(26)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", action="append", choices=FILES)
    parser.add_argument("--shape", action="append", metavar="BATCHxTOKENS")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=Knobs().threads)
    args = parser.parse_args()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    print(f"{args.threads} threads; milliseconds a run: median (least-most) of {args.rounds} turns")
    print(f"{'':12}{'  onnxruntime':26}{'  lane':26}speed  largest difference")
    for model in args.model or FILES:
        path = hf_hub_download(REPOSITORY, FILES[model])
        peer = onnxruntime.InferenceSession(path, options)
        ours = Backend.prepare(path, chip=LaneShim(Knobs(threads=args.threads)))
        for shape in args.shape or SHAPES:
            inputs = sentences(shape)
            runs = partial(peer.run, None, inputs), partial(ours.run, inputs)
            gap = np.abs(runs[0]()[0] - runs[1]()[0]).max()
            theirs, mine = zip(*([turn(run) for run in runs] for _ in range(args.rounds)), strict=True)
            speed = statistics.median(theirs) / statistics.median(mine)
            print(f"{model:5}{shape:7}{spread(theirs)}{spread(mine)}{speed:.2f}x  {gap:.1e}", flush=True)


if __name__ == "__main__":
    main()
