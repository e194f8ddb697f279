"""Does a chip keep its word? Whatever it accepts must build, write its output and no more, and keep its contract."""

from shims.tools.conform.case import PARTS
from shims.tools.conform.report import ConformReport
from shims.tools.conform.run import conform

__all__ = ["PARTS", "ConformReport", "conform"]
