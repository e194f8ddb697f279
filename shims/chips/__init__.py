"""The shipped chips."""
