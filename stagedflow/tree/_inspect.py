"""Inspection of the root node of a pytree."""

from typing import Any

from stagedflow.tree._structure import Node, Structure, flatten_node


def is_leaf_node(value: object) -> bool:
    """Return whether `value` is not a container. `None` is a container without children.

    Args:
        value: The value to test.
    """
    return flatten_node(value) is None


def is_empty_node(value: object) -> bool:
    """Return whether `value` is a container without children, such as `None`, `{}` or `()`.

    Args:
        value: The value to test.
    """
    flattened = flatten_node(value)
    return flattened is not None and not flattened[2]


def is_empty_or_leaf(value: object) -> bool:
    """Return whether `value` has no children. Pass it as `is_leaf` to treat empty nodes as leaves.

    Args:
        value: The value to test.
    """
    flattened = flatten_node(value)
    return flattened is None or not flattened[2]


def flatten_one_level(node: object) -> tuple[list[tuple[Any, Any]], Structure]:
    """Flatten only the root of a pytree.

    Args:
        node: A container.

    Returns:
        Its `(path entry, child)` pairs, and a structure that rebuilds it from its children.

    Raises:
        ValueError: If `node` is a leaf.
    """
    if (flattened := flatten_node(node)) is None:
        raise ValueError(f"a value of type {type(node).__name__} is a leaf, so it has no children")
    keys, aux, children = flattened
    root = Node(type(node), keys, aux, tuple(range(len(children))))
    return [(root.get_path_entry(i), child) for i, child in enumerate(children)], Structure(root, len(children))
