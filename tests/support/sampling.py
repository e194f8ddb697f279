"""Many cases of one kind, of which the tests run a few and `make sweeps` the rest."""

import pytest


def sampled(cases, sample):
    """Tuples of arguments for `parametrize`. `sample` holds the numbers of those that always run."""
    return [pytest.param(*case, marks=() if n in sample else pytest.mark.sweep) for n, case in enumerate(cases)]
