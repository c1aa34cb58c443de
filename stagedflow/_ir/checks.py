"""Validation of the flat lists that an author's rules return. `subject` names the rule: "choose: the vmap rule"."""

from collections.abc import Sequence

from jax import Array

from stagedflow._compat.avals import get_array_type, typeof
from stagedflow._compat.jaxprs import Aval
from stagedflow._staging.arrays import is_array
from stagedflow._staging.names import describe_value, format_type
from stagedflow.tree._match import format_bullets


def check_arrays(subject: str, results: object, expected: Sequence[Aval] | None = None) -> list[Array]:
    """Return `results` as a list. Raise `TypeError` unless they are arrays, of the `expected` types if given."""
    if not isinstance(results, list | tuple):
        raise TypeError(f"{subject} must return a list of arrays, but its result is {describe_value(results)}.")
    if errors := [f"result {i} is {describe_value(y)}" for i, y in enumerate(results) if not is_array(y)]:
        raise TypeError(f"{subject} must return a flat list of arrays:\n{format_bullets(errors)}")
    if expected is not None:
        check_types(subject, list(map(typeof, results)), expected)
    return list(results)


def _is_mismatch(actual: Aval, expected: Aval) -> bool:
    if actual is expected or actual == expected or not hasattr(actual, "dtype"):
        return False
    left, right = get_array_type(actual), get_array_type(expected)
    return (left.shape, left.dtype) != (right.shape, right.dtype)


def check_types(
    subject: str,
    actual: Sequence[Aval],
    expected: Sequence[Aval],
    role: str = "result",
    reference: str = "the expansion",
) -> None:
    def describe_mismatch(i: int) -> str:
        return f"{role} {i} is {format_type(actual[i])}, but must be {format_type(expected[i])}"

    if len(actual) != len(expected):
        raise TypeError(f"{subject} has {len(actual)} {role}s, but {reference} has {len(expected)}.")
    if indices := [i for i, pair in enumerate(zip(actual, expected, strict=True)) if _is_mismatch(*pair)]:
        raise TypeError(f"{subject} disagrees with {reference}:\n{format_bullets(indices, describe_mismatch)}")
