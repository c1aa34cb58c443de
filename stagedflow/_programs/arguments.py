"""The arguments of `explain` and `compare`."""

from collections.abc import Callable, Mapping, Sequence

import jax
from jax import Array

from stagedflow._staging.arrays import is_array
from stagedflow.tree._structure import partition


def _is_traced(leaf: object) -> bool:
    """Python numbers remain static, so that the function can use them as lengths or in an `if`."""
    return isinstance(leaf, jax.ShapeDtypeStruct) or (is_array(leaf) and type(leaf) not in (bool, int, float, complex))


def bind_static_arguments(
    f: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Callable[..., object], list[Array]]:
    """Return `f` as a function of only the arrays in its arguments, and those arrays."""
    arrays, tree = partition((args, kwargs), _is_traced)

    def call_with_arrays(*xs: Array) -> object:
        positional, keywords = tree.unflatten(xs)
        return f(*positional, **keywords)

    return call_with_arrays, arrays
