"""The ranges from which a chip with static formats takes its scales, and the names under which they are kept."""

from shims.calibration.names import origins, value_names
from shims.calibration.ranges import Calibrated, Calibration, CalibrationError

__all__ = ["Calibrated", "Calibration", "CalibrationError", "origins", "value_names"]
