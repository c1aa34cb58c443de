"""Classification of numeric leaves, and their shapes and dtypes."""

import enum
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

NUMPY_TYPES = (np.ndarray, np.generic)
_NUMBER_KINDS = (jnp.integer, jnp.floating, jnp.complexfloating)


class LeafType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    weak: bool

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def is_numeric(value: object) -> bool:
    """Return whether JAX can compute with `value`. Enums are static, even those that subclass `int`."""
    if isinstance(value, NUMPY_TYPES):
        return value.dtype == np.bool_ or get_number_kind(value.dtype) is not None
    return isinstance(value, jax.Array | int | float | complex) and not isinstance(value, enum.Enum)


def get_leaf_type(value: Any) -> LeafType:
    """Return the type that JAX assigns to an array, a scalar or a `ShapeDtypeStruct`."""
    if not hasattr(value, "shape"):
        return LeafType((), jnp.result_type(value), not isinstance(value, bool))
    dtype = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
    return LeafType(tuple(value.shape), cast(np.dtype, dtype), getattr(value, "weak_type", False))


@functools.cache
def get_number_kind(dtype: np.dtype) -> int | None:
    """Return 0 for integers, 1 for floats, 2 for complex numbers, and None for other dtypes."""
    if getattr(dtype, "kind", None) == "m":  # NumPy classifies `timedelta64` as an integer
        return None
    return next((i for i, kind in enumerate(_NUMBER_KINDS) if jnp.issubdtype(dtype, kind)), None)
