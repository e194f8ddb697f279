"""How well chips on paper foretell the drift of SmolLM2-135M: `python -m benchmarks.emulation`."""

import numpy as np
import torch
import transformers

from shims import Arithmetic, Contract, Knobs, LaneShim, Shim, load
from shims.tools.check.trial import ModelTrial, agreement
from tests.support.paper import Foreign, Paper, Unlinked, foreign_in_torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, CONTEXT = 512, 2048


def show(label: str, logits: np.ndarray, trial: ModelTrial) -> None:
    end = agreement(logits, trial.logits[:TOKENS])
    print(f"{label:<32}KL {end.kl:.2e}  same top {end.same_top:6.1%}  drift {end.drift:.2e}", flush=True)


def measure(label: str, shim: Shim, trial: ModelTrial) -> None:
    show(label, trial.model.decoder(shim, CONTEXT).feed(trial.tokens[:TOKENS], all_logits=True), trial)


def main() -> None:
    trial = ModelTrial(load(NAME, weights="q8_0"), TOKENS, CONTEXT, seed=0)
    for activations in "two_pass_int8", "int8_act":
        lane = LaneShim(Knobs(activations=activations))
        measure(f"lane, {activations}", lane, trial)
        measure(f"lane on paper, {activations}", Unlinked(lane), trial)
    narrow = Contract(name="F16Sums", classes={"product": Arithmetic(accumulator="f16")})
    measure("f16 sums in products", Paper(narrow), trial)

    trial = ModelTrial(load(NAME), TOKENS, CONTEXT, seed=0)
    measure("foreign chip on paper", Foreign(), trial)
    llama = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    show("foreign chip in torch", foreign_in_torch(llama, trial.tokens[:TOKENS]), trial)


if __name__ == "__main__":
    main()
