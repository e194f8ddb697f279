"""Tokenizers to test with, and texts that tell their rules apart."""

import json
import random
import shutil

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.checkpoints.raw_gguf import LLAMA, scalar
from tests.support.checkpoints import CORPUS

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_BITS = [*"aeht  \n\t\r'S120.,!$<-_é中🦙\xa0Я", "   ", "'ll", "'RE", " the", "light", "12345", "333", " " * 19]
_random = random.Random(0)
TEXTS = ["", " ", CORPUS, *("".join(_random.choices(_BITS, k=12)) for _ in range(200))]


def copy_tokenizer(repo, folder):
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(hf_hub_download(repo, name), folder / name)


def sentencepiece():
    """A tokenizer in Llama 2's style, and the GGUF keys that describe it: tokens and scores, but no merges."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS.splitlines(), trainers.BpeTrainer(vocab_size=160, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    pieces = sorted(learned["vocab"], key=learned["vocab"].get)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    ids = {token: id for id, token in enumerate(tokens)}
    merges = [(p[:cut], p[cut:]) for p in pieces for cut in range(1, len(p)) if p[:cut] in ids and p[cut:] in ids]

    original = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    original.add_special_tokens(tokens[:3])
    original.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    original.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    original.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return original, LLAMA | {
        "llama.vocab_size": len(tokens),
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-float(id) for id in range(len(tokens))],
        "tokenizer.ggml.token_type": [scalar(5, kind) for kind in [2, 3, 3] + [6] * 256 + [1] * len(pieces)],
    }
