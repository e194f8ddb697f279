"""How far a chip that keeps its contract may lie from an op's meaning."""

from registry.bounds.analysis import bounds
from registry.bounds.verdict import Verdict, judge

__all__ = ["Verdict", "bounds", "judge"]
