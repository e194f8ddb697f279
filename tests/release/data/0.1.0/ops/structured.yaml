version: 1
ops:
  - schema: "structured::extremes(Tensor x) -> (Tensor, Tensor)"
    outputs:
      - {size: "x.shape[:-1]", dtype: x.dtype}
      - {size: "x.shape[:-1]", dtype: x.dtype}
    requires: x.shape[-1] > 0
    kernel: extremes.py:kernel
    meaning: extremes.py:meaning
