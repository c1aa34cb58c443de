"""Descriptions of a pytree by its structure and types."""

from stagedflow._staging.outputs import Typed, typed

__all__ = ["Typed", "typed"]
