"""What is worked out from ops: reference values, emulation, error bounds and work."""
