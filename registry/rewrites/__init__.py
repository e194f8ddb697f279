"""Rewrite rules: those that bring a graph to canonical form, and those that fuse it."""
