"""An op as a chip would compute it, going by its contract alone."""

from registry.emulation.emulator import Emulator, emulate

__all__ = ["Emulator", "emulate"]
