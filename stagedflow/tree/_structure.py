"""Flattening and unflattening of pytrees that preserves dict insertion order."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax import tree_util

from stagedflow.tree._order import argsort_keys

MAX_DEPTH = 256
DICT_TYPES = (dict, collections.OrderedDict, collections.defaultdict)
SEQUENCE_TYPES = (tuple, list)

KeyPath = tuple[Any, ...]
IsLeaf = Callable[[Any], bool] | None

_REGISTRY = tree_util.default_registry
_LEAF_TREEDEF = tree_util.tree_structure(0)


class Static:
    """The `Node.type` of a static value, which is stored in `Node.aux` instead of being a leaf."""


class Node(NamedTuple):
    """One container. Each child is a `Node`, or the index of a leaf in the flat list."""

    type: type
    keys: tuple[Any, ...]  # a dict's keys, or a registered node's path entries
    aux: Any
    children: tuple[Node | int, ...]

    @property
    def is_registered(self) -> bool:
        """Whether this is a registered class instead of a built-in container."""
        return self.type not in _BUILTIN_NODE_TYPES

    def get_path_entry(self, i: int) -> object:
        """Return the key-path entry of child `i`."""
        if self.type in SEQUENCE_TYPES:
            return tree_util.SequenceKey(i)
        return tree_util.DictKey(self.keys[i]) if self.type in DICT_TYPES else self.keys[i]

    def build(self, children: list[object]) -> object:
        """Build a container of this type from `children`."""
        node_type = self.type
        if node_type is tuple:
            return tuple(children)
        if node_type is list:
            return children
        if node_type is dict or node_type is collections.OrderedDict:
            return node_type(zip(self.keys, children, strict=True))
        if node_type is collections.defaultdict:
            return collections.defaultdict(self.aux, zip(self.keys, children, strict=True))
        if node_type is Static or node_type is type(None):
            return self.aux
        slots = [_LEAF_TREEDEF] * len(children)
        treedef = tree_util.PyTreeDef.from_node_data_and_children(_REGISTRY, (node_type, self.aux), slots)
        return treedef.unflatten(children)


_BUILTIN_NODE_TYPES = frozenset({*DICT_TYPES, *SEQUENCE_TYPES, type(None), Static})
_NONE_NODE = Node(type(None), (), None, ())


def flatten_node(value: Any) -> tuple[tuple[Any, ...], Any, Sequence[Any]] | None:
    """Return the `keys`, `aux` and children of a container, or None for a leaf."""
    node_type = type(value)
    if node_type is tuple or node_type is list:
        return (), None, value
    if node_type in DICT_TYPES:
        return tuple(value), getattr(value, "default_factory", None), list(value.values())
    flattened = _REGISTRY.flatten_one_level_with_keys(value)
    if flattened is None:
        return None
    pairs, aux = list(flattened[0]), flattened[1]
    if aux is node_type and isinstance(value, tuple):  # JAX 0.10 names every namedtuple field after the first
        return tuple(map(tree_util.GetAttrKey, node_type._fields)), None, value
    return tuple(key for key, _ in pairs), aux, [child for _, child in pairs]


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class Structure:
    """A pytree without its leaves. Unlike a `PyTreeDef`, it preserves the order of dict keys.

    Args:
        root: The root node, or 0 if the pytree is a single leaf.
        num_leaves: The number of leaves.
    """

    root: Node | int
    num_leaves: int

    def unflatten(self, leaves: Sequence[object]) -> Any:
        """Build the pytree from `leaves`."""
        if len(leaves) != self.num_leaves:
            raise ValueError(f"the structure has {self.num_leaves} leaves, but {len(leaves)} were given")
        return _unflatten_node(self.root, leaves)

    def walk(self) -> Iterator[tuple[KeyPath, Node | int]]:
        """Yield every node and leaf index with its path, in preorder and insertion order."""
        pending: list[tuple[KeyPath, Node | int]] = [((), self.root)]
        while pending:
            path, node = pending.pop()
            yield path, node
            if not isinstance(node, int):
                pending += [((*path, node.get_path_entry(i)), child) for i, child in enumerate(node.children)][::-1]

    def paths(self) -> list[KeyPath]:
        """Return the key path of each leaf."""
        path_by_index = {node: path for path, node in self.walk() if isinstance(node, int)}
        return [path_by_index[i] for i in range(self.num_leaves)]

    def __repr__(self) -> str:
        return f"Structure({_format_node(self.root)})"


def get_leaf_indices(node: Node | int) -> list[int]:
    return [node] if isinstance(node, int) else [i for child in node.children for i in get_leaf_indices(child)]


def _unflatten_node(node: Node | int, leaves: Sequence[object]) -> Any:
    if isinstance(node, int):
        return leaves[node]
    return node.build(
        [leaves[child] if type(child) is int else _unflatten_node(child, leaves) for child in node.children]
    )


def _format_node(node: Node | int) -> str:
    if isinstance(node, int):
        return "*"
    if node.type in (Static, type(None)):
        return repr(node.aux)
    parts = [_format_node(child) for child in node.children]
    if node.type in DICT_TYPES:
        return "{" + ", ".join(f"{key!r}: {part}" for key, part in zip(node.keys, parts, strict=True)) + "}"
    return f"{node.type.__name__}({', '.join(parts)})"


def make_depth_error() -> ValueError:
    return ValueError(f"the tree contains itself, or is nested more than {MAX_DEPTH} levels deep")


def _flatten_value(value: object, leaves: list[object], is_leaf: IsLeaf, arrays_only: bool, depth: int) -> Node | int:
    if is_leaf is None or not is_leaf(value):
        if value is None:
            return _NONE_NODE
        if (flattened := flatten_node(value)) is not None:
            if depth == MAX_DEPTH:
                raise make_depth_error()
            keys, aux, items = flattened
            children: list[Node | int] = [0] * len(items)
            should_sort_keys = arrays_only and len(keys) > 1 and type(value) in DICT_TYPES
            for i in argsort_keys(keys) if should_sort_keys else range(len(items)):
                children[i] = _flatten_value(items[i], leaves, is_leaf, arrays_only, depth + 1)
            return Node(type(value), keys, aux, tuple(children))
        if arrays_only:
            return Node(Static, (), value, ())
    leaves.append(value)
    return len(leaves) - 1


def require_argument(name: str, value: object, is_valid: bool, expected: str) -> None:
    """Raise `TypeError` for the argument `name` of a public function, unless `is_valid`."""
    if not is_valid:
        raise TypeError(f"{name} must be {expected}, but is of type {type(value).__name__}")


def check_is_leaf(is_leaf: object) -> None:
    require_argument("is_leaf", is_leaf, is_leaf is None or callable(is_leaf), "a function or None")


def flatten(tree: object, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """Flatten a pytree in insertion order.

    Args:
        tree: The pytree.
        is_leaf: A predicate for subtrees to treat as leaves.

    Returns:
        The leaves and the structure.

    Raises:
        ValueError: If `tree` is cyclic or too deeply nested.
    """
    check_is_leaf(is_leaf)
    leaves: list[object] = []
    root = _flatten_value(tree, leaves, is_leaf, False, 0)
    return leaves, Structure(root, len(leaves))


def partition(tree: object, is_array: Callable[[Any], bool]) -> tuple[list[Any], Structure]:
    """Return the arrays of `tree` in canonical key order, and a structure that contains the static leaves."""
    leaves: list[object] = []
    root = _flatten_value(tree, leaves, is_array, True, 0)
    return leaves, Structure(root, len(leaves))


def unflatten(structure: Structure, leaves: Sequence[object]) -> Any:
    """Rebuild a pytree from the result of `flatten`.

    Args:
        structure: The structure.
        leaves: One value for each leaf of `structure`.

    Returns:
        The pytree.

    Raises:
        ValueError: If the number of leaves is wrong.
    """
    require_argument("structure", structure, isinstance(structure, Structure), "a Structure from `flatten`")
    require_argument("leaves", leaves, isinstance(leaves, Iterable), "a list")
    return structure.unflatten(list(leaves))
