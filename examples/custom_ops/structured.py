"""An op from a YAML entry, with no adapter code."""

from pathlib import Path

import torch

from shims import load_ops
from shims.torch import register_op

(extremes,) = load_ops(Path(__file__).with_suffix(".yaml")).values()
register_op(extremes)

if __name__ == "__main__":
    print(torch.ops.structured.extremes(torch.tensor([[3.0, 1.0, 2.0]])))
