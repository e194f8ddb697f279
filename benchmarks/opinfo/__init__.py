"""Torch's OpInfo database on a chip. Each case must match eager mode, raise where that raises, or be refused."""
