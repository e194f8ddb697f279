"""The released path to the error bounds."""

from registry.analysis.bounds import Verdict, bounds, judge

__all__ = ["Verdict", "bounds", "judge"]
