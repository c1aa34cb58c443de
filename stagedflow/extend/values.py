"""Construction of values from abstract values."""

from stagedflow._ir.values import zeros

__all__ = ["zeros"]
