"""The released path to the error bounds."""

from registry.analysis.bounds import bounds
from registry.analysis.verdict import Verdict, judge

__all__ = ["Verdict", "bounds", "judge"]
