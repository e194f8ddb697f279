"""Layers on integer codes whose scales are known, spelled in TOSA's operators with no float op.

Each takes `to`, the grid of its result, and `unit`, the chip's fixed-point unit. Channels come last.
"""

from registry.idioms.integer.codes import Codes, Grid, constant, requantize
from registry.idioms.integer.elementwise import add, concat, lookup, mul, sub
from registry.idioms.integer.norms import layer_norm, rms_norm, softmax
from registry.idioms.integer.products import Weights, conv, linear, matmul, sums
from registry.idioms.integer.reductions import average_pool, max_pool, reduce_mean, reduce_sum, sum_pool

__all__ = [
    "Codes",
    "Grid",
    "Weights",
    "add",
    "average_pool",
    "concat",
    "constant",
    "conv",
    "layer_norm",
    "linear",
    "lookup",
    "matmul",
    "max_pool",
    "mul",
    "reduce_mean",
    "reduce_sum",
    "requantize",
    "rms_norm",
    "softmax",
    "sub",
    "sum_pool",
    "sums",
]
