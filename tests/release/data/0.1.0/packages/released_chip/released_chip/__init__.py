"""released_chip, a chip for chip-shims."""

from released_chip.chip import Chip, Knobs

__all__ = ["Chip", "Knobs"]
