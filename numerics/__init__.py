"""How numbers are stored and rounded. Import the public names from `shims`."""
