"""Which leaves of a tree are staged as arrays. All others are static."""

import types
from typing import Any

import jax
import numpy as np

from stagedflow._compat.avals import Ref, Tracer, typeof
from stagedflow.tree._structure import Structure, partition

_is_array_by_type: dict[type, bool] = {
    **dict.fromkeys((bool, int, float, complex), True),
    **dict.fromkeys((tuple, list, dict, str, type(None), types.FunctionType), False),
}


def is_array(value: object) -> bool:
    cached_result = _is_array_by_type.get(type(value))
    if cached_result is not None:
        return cached_result
    if isinstance(value, jax.Array | Tracer | Ref):
        _is_array_by_type[type(value)] = True
        return True
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    if jax.tree_util.is_tree_node(type(value)) or isinstance(value, jax.ShapeDtypeStruct):
        return False
    if type(value).__name__ == "TransformedRef":  # `ref.at[...]` has no type, so the function closes over it
        return False
    try:
        typeof(value)
    except TypeError:
        return False
    return True


def split(tree: object) -> tuple[list[Any], Structure]:
    """Split a pytree into its arrays and a structure that contains the static leaves.

    Args:
        tree: The pytree. Python numbers and Refs count as arrays.

    Returns:
        The arrays, in an order that is independent of dict insertion order, and the `Structure`.
    """
    return partition(tree, is_array)
