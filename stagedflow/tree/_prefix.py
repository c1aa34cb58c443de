"""Broadcasting of a tree prefix, such as `in_axes`, over the leaves of a full tree."""

from collections.abc import Sequence
from typing import Any

from jax import tree_util

from stagedflow.tree._match import are_values_equal, describe_node, format_bullets, format_key_differences
from stagedflow.tree._structure import (
    DICT_TYPES,
    SEQUENCE_TYPES,
    IsLeaf,
    Node,
    Structure,
    check_is_leaf,
    flatten,
    get_leaf_indices,
)

_NAMED_ENTRIES = (tree_util.DictKey, tree_util.GetAttrKey)


def broadcast_prefix(prefix: object, tree: object, is_leaf: IsLeaf = None) -> Any:
    """Broadcast each leaf of a tree prefix over the corresponding subtree.

    Args:
        prefix: A prefix of `tree`. `None` is a leaf in it, and a list matches a tuple.
        tree: The full pytree.
        is_leaf: A predicate for subtrees of `prefix` to treat as leaves.

    Returns:
        A pytree like `tree` whose leaves come from `prefix`.

    Raises:
        ValueError: If `prefix` is not a prefix of `tree`.
    """
    check_is_leaf(is_leaf)
    _, structure = flatten(tree)
    return structure.unflatten(broadcast_to_leaves(prefix, structure, "prefix", "tree", is_leaf))


def broadcast_to_leaves(
    prefix: object, structure: Structure, prefix_name: str, tree_name: str, is_leaf: IsLeaf = None
) -> list[Any]:
    """Return the value of `prefix` for each leaf index of `structure`. The names appear in error messages."""
    prefix_leaves, prefix_structure = flatten(
        prefix, lambda value: value is None or (is_leaf is not None and is_leaf(value))
    )
    values: dict[int, object] = {}
    mismatches: list[str] = []

    def visit(prefix_node: Node | int, node: Node | int, path: str) -> None:
        if isinstance(prefix_node, int):
            values.update(dict.fromkeys(get_leaf_indices(node), prefix_leaves[prefix_node]))
            return
        pairs, note = ([], "") if isinstance(node, int) else _match_children(prefix_node, node)
        if note is not None:
            description = "a leaf" if isinstance(node, int) else describe_node(node)
            mismatches.append(
                f"{prefix_name}{path} is {describe_node(prefix_node)}, but {tree_name}{path} is {description}{note}"
            )
        for i, child in pairs:
            visit(prefix_node.children[i], child, f"{path}{prefix_node.get_path_entry(i)}")

    visit(prefix_structure.root, structure.root, "")
    if mismatches:
        raise ValueError(
            f"{prefix_name} must be a tree prefix of {tree_name}: the same containers, "
            f"down to a single value for each subtree.\n{format_bullets(mismatches)}"
        )
    return [values[i] for i in range(structure.num_leaves)]


def _match_children(prefix_node: Node, node: Node) -> tuple[list[tuple[int, Node | int]], str | None]:
    """Match the children of two nodes. Also return a possibly empty mismatch note, or None if the nodes match."""
    if _get_container_kind(prefix_node) is not _get_container_kind(node):
        return [], ""
    prefix_names, tree_names = _get_child_names(prefix_node), _get_child_names(node)
    if prefix_names is None or tree_names is None:
        if len(prefix_node.children) != len(node.children):
            return [], ""
        # Without names, only the metadata identifies the children.
        if not are_values_equal(prefix_node.aux, node.aux):
            return [], " with other metadata"
        return list(enumerate(node.children)), None
    unmatched = dict(zip(tree_names, node.children, strict=True))
    extra = [name for name in prefix_names if name not in unmatched]
    pairs = [(i, unmatched.pop(name)) for i, name in enumerate(prefix_names) if name in unmatched]
    return pairs, format_key_differences([*unmatched], extra) or None


def _get_container_kind(node: Node) -> type:
    return dict if node.type in DICT_TYPES else list if node.type in SEQUENCE_TYPES else node.type


def _get_child_names(node: Node) -> Sequence[object] | None:
    """Return the keys or field names of the children, or None if they have only indices."""
    if node.type in DICT_TYPES:
        return node.keys
    if not node.is_registered or not all(isinstance(entry, _NAMED_ENTRIES) for entry in node.keys):
        return None
    names = [entry.key if isinstance(entry, tree_util.DictKey) else entry.name for entry in node.keys]
    return names if len(set(names)) == len(names) else None
