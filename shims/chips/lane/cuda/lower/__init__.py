"""Ops as launches of the kernels, a module for each kind of op."""
