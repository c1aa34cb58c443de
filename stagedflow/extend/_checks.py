"""Checks of trees and parameters, whose errors name each leaf by its path."""

import reprlib
from collections.abc import Sequence

from jax import Array

from stagedflow._staging import outputs
from stagedflow._staging.arrays import split
from stagedflow._staging.outputs import Typed, abstractify_tree
from stagedflow._staging.trace import Function
from stagedflow.tree._match import Difference
from stagedflow.tree._structure import Structure


def require_param(operation: str, name: str, value: object, holds: bool, requirement: str) -> None:
    """Check a parameter of an operation.

    Args:
        operation: The name of the operation.
        name: The name of the parameter.
        value: The argument, which the error message shows.
        holds: Whether the argument is valid.
        requirement: The end of the sentence "`name` must be ...".

    Raises:
        TypeError: If `holds` is false.
    """
    if not holds:
        raise TypeError(f"{operation}: {name} must be {requirement}, but it is {reprlib.repr(value)}.")


def require_same_tree(operation: str, name: str, actual: object, expected_name: str, expected: object) -> None:
    """Check that two pytrees of arrays or abstract values have the same structure and equal static leaves.

    Args:
        operation: The name of the operation.
        name: The name of `actual` in the error message.
        actual: The pytree to check.
        expected_name: The name of `expected` in the error message.
        expected: The reference pytree.

    Raises:
        TypeError: If they differ. The message lists each difference by path.
    """
    differences = abstractify_tree(expected).match(abstractify_tree(actual)).differences
    _require_no_differences(
        differences, f"{operation}: {name} must have the structure of {expected_name}", name, expected_name
    )


def require_same_types(operation: str, name: str, actual: object, expected_name: str, expected: object) -> None:
    """Check what `require_same_tree` does, and that corresponding arrays have equal shapes and dtypes.

    Args:
        operation: The name of the operation.
        name: The name of `actual` in the error message.
        actual: The pytree to check.
        expected_name: The name of `expected` in the error message.
        expected: The reference pytree.

    Raises:
        TypeError: If they differ. The message lists each difference by path.
    """
    differences = abstractify_tree(expected).find_differences(abstractify_tree(actual))
    _require_no_differences(
        differences, f"{operation}: {name} must have the types of {expected_name}", name, expected_name
    )


def _require_no_differences(differences: Sequence[Difference], rule: str, name: str, expected_name: str) -> None:
    if differences:
        raise outputs.make_mismatch_error(
            rule, differences, name, expected_name, name, "Revise one so that they match."
        )


def leaves_like(
    function: Function, value: object, expected: Typed, expected_name: str, shapes: bool = True
) -> list[Array]:
    """Check a function's result against an expected structure, and flatten it.

    Args:
        function: The function that returned `value`.
        value: The result to check.
        expected: The expected structure and types.
        expected_name: The name of `expected` in the error message.
        shapes: Whether to compare the shapes of the arrays too.

    Returns:
        The arrays of `value`, in the leaf order of `expected`.

    Raises:
        TypeError: If the structures differ.
        ValueError: If only shapes differ.
    """
    leaves, tree = split(value)
    actual = outputs.typed(leaves, tree)
    matching = expected.match(actual)
    are_compatible = lambda a, b: not shapes or a.shape == b.shape
    differences = expected.find_differences(actual, are_compatible)
    if differences:
        subject = "pytree structure" if matching.differences else "shapes"
        error = outputs.make_mismatch_error(
            f"{function.operation}: {function.role}() output {subject} must match {expected_name} in {function}",
            *(differences, expected_name, "input", "output"),
            hint="Revise the function so that they match.",
        )
        raise error if matching.differences else ValueError(*error.args)
    return [leaves[i] for i in matching.indices if i is not None]


def split_aux(function: Function, result: object) -> tuple[object, list[Array], Structure]:
    """Unpack the `(solution, aux)` pair that a function returns when `has_aux=True`.

    Args:
        function: The function that returned `result`.
        result: The pair.

    Returns:
        The solution, the arrays of `aux`, and the structure of `aux`.

    Raises:
        ValueError: If `result` is not a pair.
    """
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(
            f"{function.operation}: has_aux is True, so {function} must return a pair (solution, aux), but it "
            f"returned {outputs.describe_tree(outputs.typed(*split(result)))}. Return a pair, or set has_aux=False."
        )
    return result[0], *split(result[1])
