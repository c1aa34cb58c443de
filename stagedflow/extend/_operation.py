"""The decorator that gives an author's function the call path of the built-in operations."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from jax import Array

from stagedflow._cache.guards import GuardedCode
from stagedflow._compat.tracebacks import public
from stagedflow._ir.expansion import call_expansion
from stagedflow._ir.lists import fill_missing
from stagedflow._staging.arrays import split
from stagedflow._staging.leaks import get_static_values
from stagedflow._staging.names import require_callable
from stagedflow.tree._structure import Structure

P = ParamSpec("P")
T = TypeVar("T")


def operation(f: Callable[P, T]) -> Callable[P, T]:
    """Give a function the trace cache, the fast eager path and the passes of the built-in operations.

    Args:
        f: The function. Arrays and Python numbers in its positional arguments are traced. Other leaves and all keyword
            arguments are static.

    Returns:
        A function with the signature of `f`.
    """
    require_callable("operation", f=f)
    name = getattr(f, "__name__", type(f).__name__)
    guarded = GuardedCode(f)

    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # Top-level function arguments are kept out of `tree`, so that the key lists them only once.
        function_args = tuple(arg if type(arg) is types.FunctionType else None for arg in args)
        arrays, tree = split([arg for arg, function in zip(args, function_args, strict=True) if function is None])
        # The cache takes an entry's owners from `statics`, and does not search structures for them.
        nested_functions = tuple(filter(callable, get_static_values(tree.root)))
        statics = (guarded, function_args, tree, tuple(kwargs), tuple(kwargs.values()), nested_functions)
        outs, out_tree = call_expansion(name, _expand, statics, arrays)
        return out_tree.unflatten(outs)

    return public(call)


def _expand(
    f: GuardedCode,
    function_args: Sequence[object],
    tree: Structure,
    keys: Sequence[str],
    values: Sequence[object],
    _nested_functions: Sequence[object],
    arrays: list[Array],
) -> tuple[list[Array], Structure]:
    return split(f.code(*fill_missing(function_args, tree.unflatten(arrays)), **dict(zip(keys, values, strict=True))))
