"""A released path to `Value`, which `shims` exports too."""

from registry.ir import Value

__all__ = ["Value"]
