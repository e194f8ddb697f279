"""A user's folder, and the commands whose output is recorded. All of it runs on a release and on today's code alike."""

import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

import shims
from shims.cli import main

HERE = Path(__file__).parent
DATA = HERE / "data"
RELEASES = sorted(DATA.iterdir())
ROOT = Path(shims.__file__).parents[1]

REPORTS = {
    "plan": "plan mine:attend --chip mine:Lacking --fallback mine:Paper --stage optimize",
    "plan_model": "plan model --weights q8_0 --knob isa=portable --knob threads=1",
    "why": "why mine:attend --chip mine:Lacking --measure --baseline why.json",
    "check": "check model --chip mine:Paper --tokens 4 --baseline check.json",
    "check_sweep": "check mine:attend --chip mine:Paper --sweep cache",
    "conform": "conform mine:Paper --class rms_norm --require-kernels --baseline conform.json",
    "profile": "profile mine:head --chip mine:Rated --runs 1 --trace trace.json",
    "tune": "tune model --chip mine:Paper --knob cache=f16 --max-kl 1 --prompt 4 --answer 2 --rounds 3",
    "warm": "warm mine:attend --chip mine:Paper",
    "cache": "cache",
    "chips": "chips reference",
    "new": "new another-chip",
}
BASELINES = ("why", "check", "conform")
WARM = "warm mine:head --chip released_chip:Chip"
CUSTOM_OPS = ("released_ops::soft_cap", "structured::extremes")

CONFIG = {
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "tie_word_embeddings": True,
}


def save_model(folder, seed=0):
    """A Llama of one layer. Its weights take few values, so that copies of them compress well."""
    matrices = [*(f"self_attn.{name}" for name in "qkvo"), *(f"mlp.{name}" for name in ("gate", "up", "down"))]
    norms = "layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"
    shapes = {"embed_tokens": (128, 32), **{f"layers.0.{name}_proj": (32, 32) for name in matrices}}
    shapes |= dict.fromkeys(norms, (32,))
    random = np.random.default_rng(seed)
    weights = {f"model.{name}.weight": random.integers(-2, 3, shape).astype("f4") / 8 for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return weights


@contextmanager
def entered(folder, packages):
    """Work in `folder`, with a model, `mine`, the packages and an empty cache. Nothing stays imported or defined."""
    save_model(folder / "model")
    shutil.copy(HERE / "mine.py", folder)
    for name in "released_chip", "released_ops":
        shutil.copytree(packages / name / name, folder / name)
    with (
        chdir(folder),
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
        mock.patch.dict(os.environ, SHIMS_CACHE=str(folder / "cache")),
    ):
        try:
            yield
        finally:
            for name in CUSTOM_OPS:
                with suppress(shims.ShimsError):
                    shims.find_op(name).remove()
            for name in [name for name in sys.modules if name.startswith(("released_", "mine"))]:
                del sys.modules[name]


def report(command):
    """What a command prints with --json, whatever its exit status."""
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit), mock.patch("gc.set_threshold"):
        main([*command.split(), "--json"])
    return json.loads(printed.getvalue())


def python(*arguments, cwd=None, **variables):
    """Run a new interpreter on the same chip-shims, and give what it prints."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1", **variables}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
