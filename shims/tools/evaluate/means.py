"""Means and their standard errors, in constant memory."""

import math

from shims.report import Record


class Mean(Record):
    """A mean and its standard error, which is `None` where the data cannot give one."""

    value: float
    error: float | None = None


class RunningMean:
    """The mean of values that come in groups. Groups are taken to be independent, and the values in one are not.

    With groups of sums s and sizes n, the variance of the mean m is sum((s - m n)^2) / (sum(n)^2 - sum(n^2)). For
    groups of one size, that is the usual variance of a mean of their means. A tiny group does not count as a whole one.
    """

    def __init__(self) -> None:
        self.groups = self.count = 0
        self._total = 0.0
        # Moments of the groups' means, weighted by n^2 and kept centred so that nothing cancels.
        self._weight = self._centre = self._spread = 0.0

    def add(self, total: float, count: int = 1) -> None:
        """One group, by the sum and the number of its values."""
        if not count:
            return
        self.groups += 1
        self.count += count
        self._total += total
        self._weight += count * count
        offset = total / count - self._centre
        self._centre += offset * count * count / self._weight
        self._spread += count * count * offset * (total / count - self._centre)

    def mean(self) -> Mean:
        value = self._total / self.count if self.count else math.nan
        if self.groups < 2 or not math.isfinite(value):
            return Mean(value=value)
        shift = self._centre - value
        squares = max(self._spread + self._weight * shift * shift, 0)
        return Mean(value=value, error=math.sqrt(squares / (self.count**2 - self._weight)))
