"""Our GGUF reader on llama.cpp's own files: its vocabulary tests, and what its converter makes of each architecture.

`make llama-cpp-files` fetches the source and runs this. The status is 1 if anything differs or is refused.
"""

import argparse
import logging
import os
import runpy
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceTrainer

from shims import ReferenceShim, ShimsError, load
from shims.checkpoints import hub
from shims.checkpoints.gguf import vocabulary
from shims.checkpoints.gguf.reader import read_file
from tests.models.oracle import relative_error
from tests.support.architectures import ARCHITECTURES
from tests.support.checkpoints import CORPUS, save_llama

SEPARATOR = "\n__ggml_vocab_test__\n"
OTHER_FAMILIES = "bert-bge", "gemma-4"
"""Vocabularies of kinds that no built-in architecture has. They must be refused."""
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
TOLERANCE = 2e-5


def vocabularies(source: Path) -> Iterator[tuple[str, bool, str]]:
    """Each has texts, and the ids that they must give."""
    for inputs in sorted((source / "models").glob("ggml-vocab-*.gguf.inp")):
        path = inputs.with_suffix("")
        name = path.stem.removeprefix("ggml-vocab-")
        metadata, _ = read_file(path)
        if name == "qwen35":  # its ids are of texts that were not composed first, as Qwen's own tokenizer does
            metadata = replace(metadata, values={**metadata.values, "tokenizer.ggml.normalizer.nfc": False})
        try:
            tokenizer = vocabulary.build(metadata)
        except ShimsError as error:
            yield name, name in OTHER_FAMILIES, f"refused: {str(error).removeprefix(f'{path}: ')}"
            continue
        texts = inputs.read_bytes().decode().split(SEPARATOR)[:-1]
        lines = inputs.with_suffix(".out").read_text().splitlines()
        opening = tokenizer.encode("")
        wrong = [
            text
            for text, line in zip(texts, lines, strict=True)
            if tokenizer.encode(text) != [*opening, *map(int, line.split())]
        ]
        yield (
            name,
            not wrong,
            f"{len(texts) - len(wrong)} of {len(texts)} texts{f', not {wrong[0]!r:.60}' if wrong else ''}",
        )


def convert(source: Path, folder: Path, *options: str) -> Path:
    """In this process, since each new one would import torch."""
    path, script = folder / "model.gguf", str(source / "convert_hf_to_gguf.py")
    with patch.object(sys, "argv", [script, str(folder), "--outfile", str(path), *options]):
        runpy.run_path(script, run_name="__main__")
    return path


def add_tokenizer(folder: Path, sentencepiece: bool) -> None:
    """The converter knows a byte-level tokenizer by its output, so that must be a real one."""

    if sentencepiece:
        with (folder / "tokenizer.model").open("wb") as file:
            lines = iter(CORPUS.splitlines())
            SentencePieceTrainer.train(
                sentence_iterator=lines, model_writer=file, model_type="bpe", vocab_size=100, minloglevel=2
            )
    else:
        shutil.copy(hf_hub_download("openai-community/gpt2", "tokenizer.json"), folder)
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def add_draft_layer(folder: Path, layers: int) -> None:
    """Qwen's released checkpoints have a layer for speculative decoding, which transformers does not save."""

    tensors = load_file(folder / "model.safetensors")
    last = f"model.layers.{layers - 1}."
    draft = {name.replace(last, "mtp.layers.0."): 2 * each for name, each in tensors.items() if name.startswith(last)}
    gain = tensors["model.norm.weight"]
    draft |= {f"mtp.{name}.weight": gain.clone() for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    draft["mtp.fc.weight"] = gain.new_ones(len(gain), 2 * len(gain))
    save_file(tensors | draft, folder / "model.safetensors", {"format": "pt"})


def conversions(source: Path) -> Iterator[tuple[str, bool, str]]:
    """Our logits from each converted file, against those of transformers from the folder."""

    cases = {name: {"model_type": name, **fields} for name, fields in ARCHITECTURES.items()}
    cases["mistral"]["sliding_window"] = None  # the converter leaves it out
    # Released configs have these two fields, and the converter needs them, but transformers does not write them.
    cases["deepseek_v3"]["scoring_func"] = "sigmoid"
    cases["gpt2"]["n_ctx"] = 256
    cases["llama"] = {"attention_bias": True, "head_dim": 16}
    cases["llama, YaRN"] = {"rope_parameters": YARN | {"truncate": False, "attention_factor": 1.3, "beta_fast": 8}}
    ids = list(range(10, 50))
    for name, fields in cases.items():
        with TemporaryDirectory() as temporary:
            folder, sentencepiece = Path(temporary), not name.startswith(("deepseek", "gpt2", "qwen3_"))
            model = save_llama(folder, vocab_size=320 if sentencepiece else 50304, **fields)
            add_tokenizer(folder, sentencepiece)
            if "layer_types" in fields:
                add_draft_layer(folder, model.config.num_hidden_layers)
            expected = model(torch.tensor([ids])).logits[0].detach().numpy()
            for options in [], ["--fuse-qkv", *(["--fuse-gate-up-exps"] if name == "qwen3_next" else [])]:
                title = " ".join([name, *options])
                path = convert(source, folder, "--outtype", "f32", *options)
                try:
                    converted = load(path)
                    logits = converted.decoder(ReferenceShim(), context=64).feed(ids, all_logits=True)
                    assert converted.tokenizer.encode("The sky")
                except ShimsError as refusal:
                    yield title, False, f"refused: {refusal}"
                    continue
                error = relative_error(logits, expected)
                yield title, error < TOLERANCE, f"relative error {error:.1e}"


def real_model(source: Path) -> Iterator[tuple[str, bool, str]]:
    """A chat's ids, its end and its answer, from the converted file and from the folder."""

    with TemporaryDirectory() as temporary:
        folder = shutil.copytree(hub.fetch(hub.HubId.of(SMOLLM)), Path(temporary, "model"))
        models = load(convert(source, folder, "--outtype", "bf16", "--fuse-qkv")), load(folder)
        asked = "What is the capital of France?"
        answers = ["".join(model.decoder(ReferenceShim(), context=64).generate(asked, 12)) for model in models]
        yield SMOLLM, answers[0] == answers[1], repr(answers[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a checkout of llama.cpp")
    source = parser.parse_args().source.resolve()
    sys.path.append(str(source))
    os.environ["NO_LOCAL_GGUF"] = "1"  # the make target has installed the source's own gguf package
    logging.disable(logging.WARNING)

    failures = 0
    for part in vocabularies, conversions, real_model:
        for name, passed, detail in part(source):
            print(f"{'ok' if passed else 'FAILED':7}{name:50}{detail}", flush=True)
            failures += not passed
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
