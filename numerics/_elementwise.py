"""Compiled loops for the steps that take most of an emulation's time in NumPy. They pay only on large arrays."""

import math

import numpy as np
from numba import boolean, float32, float64, uint32

from numerics._jit import entry, read, step

Vector = np.ndarray[tuple[int], np.dtype[np.float32]]
Matrix = np.ndarray[tuple[int, int], np.dtype[np.float32]]
Bits = np.ndarray[tuple[int, ...], np.dtype[np.uint32]]

_COSH = tuple(1 / math.factorial(n) for n in range(10, -1, -2))
_SINH = tuple(1 / math.factorial(n) for n in range(11, 0, -2))
_SINE = tuple((-1) ** (n // 2) * math.pi**n / math.factorial(n) for n in range(11, 0, -2))
"""Taylor series, from the highest term. The sine's argument is in half turns."""
_LN2 = math.log(2)
_WHOLE = 1.5 * 2.0**52
"""Adding this leaves a number's nearest integer in the low bits."""


@step
def _series(terms: tuple[float, ...], square: float) -> float:
    """A polynomial without its constant term."""
    return ((((terms[0] * square + terms[1]) * square + terms[2]) * square + terms[3]) * square + terms[4]) * square


@step
def _exp(x: float) -> float:
    """Good to 2e-14 wherever f32 can hold the result."""
    x = -200.0 if x < -200 else 200.0 if x > 200 else x
    shifted = x * (1 / _LN2) + _WHOLE
    power = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)
    rest = x - (shifted - _WHOLE) * _LN2
    return float(power * (1 + rest + (_series(_COSH, rest * rest) + rest * _series(_SINH, rest * rest))))


@step
def _sine(x: float) -> float:
    """Good to 1e-7, never beyond 1, and zero where x is not finite."""
    half_turns = x * (1 / math.pi)
    half_turns -= 2 * np.rint(half_turns / 2)
    near = half_turns if abs(half_turns) < 0.5 else math.copysign(1, half_turns) - half_turns
    return near * (_series(_SINE, near * near) + math.pi) if abs(near) <= 0.5 else 0.0


@step
def _moved(exact: float, phase: np.float32, relative: float, absolute: float) -> float:
    return exact + (relative * exact + absolute) * _sine(np.float64(phase)) if relative or absolute else exact


@step
def _nearest(x: np.float32, spacing: np.float32, least_normal: np.float32) -> np.float32:
    power = np.uint32(np.float32(x).view(np.uint32) & 0x7F800000).view(np.float32)
    size = (power if power > least_normal else least_normal) * spacing
    return np.float32(np.rint(x / size) * size)


@entry(read(float32, 1), float32[::1], boolean, float32, float64, float64)
def exponential(x: Vector, out: Vector, sigmoid: bool, ripple: np.float32, relative: float, absolute: float) -> None:
    """exp or the sigmoid, with the error that `arithmetic.approximate` gives it."""
    if sigmoid:
        for i in range(len(x)):
            out[i] = _moved(1 / (1 + _exp(-np.float64(x[i]))), x[i] * ripple, relative, absolute)
    else:
        for i in range(len(x)):
            out[i] = _moved(_exp(np.float64(x[i])), x[i] * ripple, relative, absolute)


@entry(read(float32, 1), float32[::1], float32, float32, float32)
def to_nearest(x: Vector, out: Vector, spacing: np.float32, least_normal: np.float32, largest: np.float32) -> bool:
    """Rounds to a narrower type, whose values are `spacing` apart at 1. It says whether all came within its range."""
    within = True
    for i in range(len(x)):
        out[i] = _nearest(x[i], spacing, least_normal)
        within &= bool(abs(out[i]) <= largest)
    return within


@entry(read(uint32, 2), uint32[::1])
def peaks(groups: Bits, out: Bits) -> None:
    """The largest magnitude in each row, as bits. They order as the magnitudes do, with NaN above all."""
    for row in range(len(groups)):
        group, peak = groups[row], np.uint32(0)
        for i in range(len(group)):
            peak = np.uint32(max(peak, np.uint32(group[i] & 0x7FFFFFFF)))
        out[row] = peak


@entry(read(float32, 2), float32[:, ::1], read(float32, 1), boolean, float32, float32, float32, float32)
def read_back(
    groups: Matrix,
    out: Matrix,
    scales: Vector,
    by_reciprocal: bool,
    tensor_scale: np.float32,
    spacing: np.float32,
    least_normal: np.float32,
    largest: np.float32,
) -> None:
    """Each row as the nearest elements, saturating, times its scale and then the tensor's."""
    for row in range(len(groups)):
        group, result, scale = groups[row], out[row], scales[row]
        reciprocal = np.float32(1) / tensor_scale / scale
        for i in range(len(group)):
            x = group[i] * reciprocal if by_reciprocal else group[i] / scale
            x = largest if x > largest else -largest if x < -largest else x
            result[i] = _nearest(x, spacing, least_normal) * scale * tensor_scale
