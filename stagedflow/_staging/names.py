"""Names of the user's functions, parameters and leaves, for error messages and debug info."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence

import numpy as np

from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Aval
from stagedflow._staging.arrays import is_array
from stagedflow.tree._structure import DICT_TYPES, SEQUENCE_TYPES, Node, Structure


def describe_function(f: Callable[..., object]) -> str:
    """Return the name and location of `f`, such as `step at model.py:12`."""
    if hasattr(f, "__wrapped__"):
        f = inspect.unwrap(f)
    while isinstance(f, functools.partial):
        f = inspect.unwrap(f.func)
    name = getattr(f, "__name__", type(f).__name__)
    code = getattr(f, "__code__", None) or getattr(inspect.unwrap(type(f).__call__), "__code__", None)
    return f"{name} at {code.co_filename}:{code.co_firstlineno}" if code else name


def get_parameter_names(f: Callable[..., object], count: int) -> list[str]:
    """Return the names of the parameters that receive the first `count` positional arguments of `f`."""
    if type(f) is types.FunctionType and not f.__dict__ and count <= f.__code__.co_argcount:
        return list(f.__code__.co_varnames[:count])  # `inspect.signature` costs as much as tracing an equation
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):  # some built-ins have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    variadic_name = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return names + [f"{variadic_name}[{i}]" for i in range(count - len(names))]


def get_leaf_names(structure: Structure, name: str) -> list[str]:
    """Return each leaf's path under `name`, such as `state['opt'].mu[2]`."""
    names = [""] * structure.num_leaves
    _assign_leaf_names(structure.root, name, names)
    return names


def get_argument_names(f: Callable[..., object], structures: Sequence[Structure]) -> list[str]:
    """Return the path of each leaf of the arguments of `f`."""
    parameters = get_parameter_names(f, len(structures))
    return [
        name
        for structure, parameter in zip(structures, parameters, strict=True)
        for name in get_leaf_names(structure, parameter)
    ]


def _assign_leaf_names(node: Node | int, name: str, names: list[str]) -> None:
    if isinstance(node, int):
        names[node] = name
        return
    if node.type in DICT_TYPES or node.type in SEQUENCE_TYPES:
        entries = [f"{name}[{key!r}]" for key in node.keys or range(len(node.children))]
    else:
        entries = [f"{name}{key}" for key in node.keys]
    for child, entry in zip(node.children, entries, strict=True):
        if type(child) is int:
            names[child] = entry
        else:
            _assign_leaf_names(child, entry, names)


def format_type(aval: Aval) -> str:
    return aval.str_short().removeprefix("~")


def describe_value(value: object) -> str:
    """Describe `value` as the end of the sentence "but it is ..."."""
    if value is None or type(value) in (bool, int, float, complex):
        return repr(value)
    if is_array(value):
        return format_type(typeof(value))
    return f"a NumPy array of {value.dtype}" if isinstance(value, np.ndarray) else f"of type {type(value).__name__}"


def require_callable(operation: str, **functions: object) -> None:
    """Check that arguments are callable.

    Args:
        operation: The name of the operation, for the error message.
        **functions: The values to check, by parameter name.

    Raises:
        TypeError: If a value is not callable.
    """
    for role, f in functions.items():
        if not callable(f):
            raise TypeError(
                f"{operation}: {role} must be callable, but it is {describe_value(f)}. "
                "Pass the function itself, not the result of calling it, and check the order of the arguments."
            )
