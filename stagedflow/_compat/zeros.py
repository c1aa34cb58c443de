"""Symbolic zeros: the tangents and cotangents that JAX knows to be zero, and has not instantiated."""

from collections.abc import Iterable
from typing import Any

from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad


def is_zero(value: object) -> bool:
    """Return whether `value` is a symbolic zero, as primitive rules or custom derivative rules receive it.

    Args:
        value: A tangent or cotangent.
    """
    return isinstance(value, ad.Zero | SymbolicZero)


def prune_zeros(values: Iterable[Any]) -> list[Any]:
    """Return `values` without the symbolic zeros.

    Args:
        values: Arrays and symbolic zeros.
    """
    return [value for value in values if not is_zero(value)]


def instantiate_zeros(values: Iterable[Any]) -> list[Any]:
    """Return `values` with each symbolic zero replaced by an array.

    Args:
        values: Arrays and symbolic zeros.
    """
    return [ad.zeros_like_aval(value.aval) if is_zero(value) else value for value in values]
