"""chip-shims."""
