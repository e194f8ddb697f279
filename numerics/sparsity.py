"""Structured sparsity: of each few values in a row, only the largest are kept."""

import numpy as np

from numerics.dtypes import Array


def pruned(x: Array, kept: int, among: int) -> Array:
    """With zeros for the rest. Of equal magnitudes the first is kept, and NaN counts as the largest."""
    sizes = np.abs(x).view(f"i{x.itemsize}")  # magnitudes order as their bits do
    return np.where(rivals(sizes, sizes, among, first_wins=True) < kept, x, 0)


def rivals(own: Array, others: Array, among: int, first_wins: bool = False) -> Array:
    """For each of `own`, how many `others` at the other places of its group are larger.

    With `first_wins`, equal ones before it count too. A short last group is padded with zeros.
    """
    shape = own.shape
    own, others = (_by_place(np.atleast_1d(x), among) for x in (own, others))
    counts = np.zeros(own.shape, np.int8)
    for place in range(among):
        counts[:place] += others[place] > own[:place]
        counts[place + 1 :] += (np.greater_equal if first_wins else np.greater)(others[place], own[place + 1 :])
    rows = np.moveaxis(counts, 0, -1).reshape(*shape[:-1], others.shape[-1] * among)
    return rows[..., : shape[-1] if shape else 1].reshape(shape)


def _by_place(x: Array, among: int) -> Array:
    """[..., groups * among] as [among, ..., groups]."""
    if short := -x.shape[-1] % among:
        x = np.concatenate([x, np.zeros((*x.shape[:-1], short), x.dtype)], -1)
    return np.ascontiguousarray(np.moveaxis(x.reshape(*x.shape[:-1], x.shape[-1] // among, among), -1, 0))
