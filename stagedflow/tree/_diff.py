"""Comparing two trees by structure and type."""

import jax

from stagedflow.tree._leaf_type import NUMPY_TYPES, LeafType, get_leaf_type, get_number_kind, is_numeric
from stagedflow.tree._match import Difference, Kind, are_values_equal, format_bullets, format_short, match_structures
from stagedflow.tree._structure import IsLeaf, flatten


def diff(expected: object, actual: object, is_leaf: IsLeaf = None) -> list[Difference]:
    """List the differences between two pytrees.

    Arrays, scalars and `ShapeDtypeStruct`s are compared by shape and dtype, never by value. Other values that `is_leaf`
    accepts are compared by class, and the remaining leaves by equality.

    Args:
        expected: The reference pytree.
        actual: The pytree to compare with it.
        is_leaf: A predicate for subtrees to treat as leaves.

    Returns:
        The differences in structure, followed by the differences in leaves.
    """
    expected_leaves, structure = flatten(expected, is_leaf)
    actual_leaves, actual_structure = flatten(actual, is_leaf)
    matching = match_structures(
        structure,
        actual_structure,
        lambda i: _describe_leaf(expected_leaves[i]),
        lambda i: _describe_leaf(actual_leaves[i]),
    )
    changes = [
        (i, change)
        for i, index in enumerate(matching.indices)
        if index is not None and (change := _compare_leaves(expected_leaves[i], actual_leaves[index], is_leaf))
    ]
    paths = structure.paths() if changes else []
    return matching.differences + [Difference(paths[i], *change) for i, change in changes]


def assert_match(expected: object, actual: object, is_leaf: IsLeaf = None) -> None:
    """Assert that `diff` finds no difference.

    Args:
        expected: The reference pytree.
        actual: The pytree to compare with it.
        is_leaf: A predicate for subtrees to treat as leaves.

    Raises:
        AssertionError: If the pytrees differ. The message lists each difference by path.
    """
    if differences := diff(expected, actual, is_leaf):
        raise AssertionError(f"the trees do not match:\n{format_bullets(differences, Difference.describe)}")


def _compare_leaves(a: object, b: object, is_leaf: IsLeaf) -> tuple[Kind, str, str] | None:
    if _has_type(a) and _has_type(b):
        a_type, b_type = get_leaf_type(a), get_leaf_type(b)
        # JAX canonicalizes 64-bit dtypes, which must not hide a difference between two NumPy arrays.
        if isinstance(a, NUMPY_TYPES) and isinstance(b, NUMPY_TYPES):
            a_type, b_type = a_type._replace(dtype=a.dtype), b_type._replace(dtype=b.dtype)
        return None if _are_compatible(a_type, b_type) else ("type", str(a_type), str(b_type))
    if _has_type(a) or _has_type(b):
        return "type", _describe_leaf(a), _describe_leaf(b)
    if is_leaf is not None and (is_leaf(a) or is_leaf(b)):
        return None if type(a) is type(b) else ("type", f"a {type(a).__name__}", f"a {type(b).__name__}")
    return None if are_values_equal(a, b) else ("static", _describe_leaf(a), _describe_leaf(b))


def _are_compatible(a: LeafType, b: LeafType) -> bool:
    if a.shape != b.shape:
        return False
    if a.dtype == b.dtype:
        return True
    kind = get_number_kind(a.dtype)
    return (a.weak or b.weak) and kind is not None and kind == get_number_kind(b.dtype)


def _has_type(value: object) -> bool:
    return is_numeric(value) or isinstance(value, jax.ShapeDtypeStruct)


def _describe_leaf(value: object) -> str:
    return str(get_leaf_type(value)) if _has_type(value) else f"the static value {format_short(value)}"
