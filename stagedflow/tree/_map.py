"""Mapping over leaves in insertion order."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stagedflow.tree._match import format_bullets, match_structures
from stagedflow.tree._structure import (
    DICT_TYPES,
    IsLeaf,
    KeyPath,
    Node,
    Structure,
    flatten,
    flatten_node,
    require_argument,
)


def leaves(tree: object, is_leaf: IsLeaf = None) -> list[Any]:
    """Return the leaves of a pytree in insertion order.

    Args:
        tree: The pytree.
        is_leaf: A predicate for subtrees to treat as leaves.
    """
    return flatten(tree, is_leaf)[0]


def leaves_with_path(tree: object, is_leaf: IsLeaf = None) -> list[tuple[KeyPath, Any]]:
    """Return the `(key path, leaf)` pairs of a pytree in insertion order.

    Args:
        tree: The pytree.
        is_leaf: A predicate for subtrees to treat as leaves.
    """
    values, structure = flatten(tree, is_leaf)
    return list(zip(structure.paths(), values, strict=True))


def map(f: Callable[..., object], tree: object, *rest: object, is_leaf: IsLeaf = None) -> Any:
    """Apply a function to each leaf. Dict keys are matched by name.

    Args:
        f: Receives a leaf of `tree`, and the value at the same path in each of `rest`.
        tree: The pytree that determines the structure and key order of the result.
        *rest: Pytrees that have `tree` as a prefix.
        is_leaf: A predicate for subtrees of `tree` to treat as leaves.

    Returns:
        A pytree like `tree` with the results of `f`.

    Raises:
        ValueError: If `tree` is not a prefix of one of `rest`.
    """
    require_argument("f", f, callable(f), "a function")
    structure, rows = _align_leaves(tree, rest, is_leaf)
    return structure.unflatten([f(*row) for row in rows])


def map_with_path(f: Callable[..., object], tree: object, *rest: object, is_leaf: IsLeaf = None) -> Any:
    """Apply a function to each leaf and its key path. Dict keys are matched by name.

    Args:
        f: Receives a key path, the leaf of `tree`, and the value at that path in each of `rest`.
        tree: The pytree that determines the structure and key order of the result.
        *rest: Pytrees that have `tree` as a prefix.
        is_leaf: A predicate for subtrees of `tree` to treat as leaves.

    Returns:
        A pytree like `tree` with the results of `f`.

    Raises:
        ValueError: If `tree` is not a prefix of one of `rest`.
    """
    require_argument("f", f, callable(f), "a function")
    structure, rows = _align_leaves(tree, rest, is_leaf)
    return structure.unflatten([f(path, *row) for path, row in zip(structure.paths(), rows, strict=True)])


def _align_leaves(
    tree: object, rest: Sequence[object], is_leaf: IsLeaf
) -> tuple[Structure, Iterator[tuple[object, ...]]]:
    first_leaves, structure = flatten(tree, is_leaf)
    columns = [first_leaves]
    for index, other in enumerate(rest):
        values: list[object] = []
        root = _flatten_up_to(structure.root, other, values)
        matching = match_structures(structure, Structure(root, len(values)))
        if matching.differences:
            details = format_bullets(matching.differences, lambda d: d.describe("", "in tree", f"in rest[{index}]"))
            raise ValueError(f"the trees to map over must have the same structure:\n{details}")
        columns.append([values[leaf_index] for leaf_index in matching.indices if leaf_index is not None])
    return structure, zip(*columns, strict=True)


def _flatten_up_to(prefix: Node | int, value: object, values: list[object]) -> Node | int:
    """Flatten `value` no deeper than `prefix`."""
    if isinstance(prefix, int) or (flattened := flatten_node(value)) is None:
        values.append(value)
        return len(values) - 1
    keys, aux, items = flattened
    # A child with no counterpart in `prefix` is not flattened, and `match_structures` reports it.
    if type(value) in DICT_TYPES:
        by_key = dict(zip(prefix.keys, prefix.children, strict=False))  # a sequence has no keys
        child_prefixes = [by_key.get(key, 0) for key in keys]
    else:
        child_prefixes = [*prefix.children[: len(items)], *[0] * (len(items) - len(prefix.children))]
    return Node(
        type(value),
        keys,
        aux,
        tuple([_flatten_up_to(child, item, values) for child, item in zip(child_prefixes, items, strict=True)]),
    )
