"""Conversions between the three path formats: JAX key paths, plain tuples and dotted names."""

from collections.abc import Sequence
from typing import Any

from jax import tree_util

from stagedflow.tree._inspect import flatten_one_level, is_empty_or_leaf, is_leaf_node
from stagedflow.tree._map import map_with_path
from stagedflow.tree._match import format_keys, format_short
from stagedflow.tree._structure import DICT_TYPES, MAX_DEPTH, SEQUENCE_TYPES, KeyPath, make_depth_error

Path = Sequence[object] | str
INDEX_ENTRIES = (tree_util.SequenceKey, tree_util.FlattenedIndexKey)

_KEY_FIELD_BY_ENTRY_TYPE = {
    tree_util.DictKey: "key",
    tree_util.GetAttrKey: "name",
    tree_util.SequenceKey: "idx",
    tree_util.FlattenedIndexKey: "key",
}


def get_plain_key(entry: object) -> Any:
    """Return the key, field name or index in a JAX path entry. Any other value is returned unchanged."""
    field = _KEY_FIELD_BY_ENTRY_TYPE.get(type(entry))
    return entry if field is None else getattr(entry, field)


def to_flat_key(path: Sequence[object]) -> tuple[str, ...]:
    return tuple(str(get_plain_key(entry)) for entry in path)


def check_separator(sep: object) -> None:
    if not isinstance(sep, str):
        raise TypeError(f"sep must be a string, but is {format_short(sep)}")
    if not sep:
        raise ValueError("sep must not be empty")


def to_tuple_path(path: Path, sep: str = ".") -> tuple[Any, ...]:
    """Convert a path to a plain tuple.

    Args:
        path: A key path, a plain tuple or a dotted name.
        sep: The separator in a dotted name.

    Returns:
        The keys, field names and indices of `path`. The parts of a dotted name are strings.
    """
    check_separator(sep)
    if isinstance(path, str):
        return tuple(path.split(sep)) if path else ()
    if not isinstance(path, SEQUENCE_TYPES):
        raise TypeError(f"a path must be a tuple of keys or a dotted name, but is {format_short(path)}")
    return tuple(map(get_plain_key, path))


def to_name(path: Path, sep: str = ".") -> str:
    """Convert a path to a dotted name.

    Args:
        path: A key path, a plain tuple or a dotted name.
        sep: The separator.

    Returns:
        The parts of `path`, joined by `sep`.
    """
    parts = to_tuple_path(path, sep)  # which checks `sep`
    return sep.join(map(str, parts))


def to_key_path(tree: object, path: Path, sep: str = ".") -> KeyPath:
    """Resolve a path in a pytree to a JAX key path.

    Args:
        tree: The pytree.
        path: A key path, a plain tuple or a dotted name.
        sep: The separator in a dotted name.

    Returns:
        The key path.

    Raises:
        ValueError: If `path` does not exist or is ambiguous.
    """
    return _resolve_path(tree, path, sep)[0]


def select(tree: object, path: Path, sep: str = ".") -> Any:
    """Look up a subtree by path.

    Args:
        tree: The pytree.
        path: A key path, a plain tuple or a dotted name.
        sep: The separator in a dotted name.

    Returns:
        The subtree or leaf at `path`.

    Raises:
        ValueError: If `path` does not exist or is ambiguous.
    """
    return _resolve_path(tree, path, sep)[1]


def param_names(tree: object, *, include_empty_nodes: bool = True, sep: str = ".") -> Any:
    """Replace each leaf with its dotted name.

    Args:
        tree: The pytree.
        include_empty_nodes: Whether empty nodes such as `None` are named too.
        sep: The separator.

    Returns:
        A pytree like `tree` with string leaves.

    Raises:
        ValueError: If two leaves have the same name.
    """
    check_separator(sep)
    path_by_name: dict[str, KeyPath] = {}

    def assign_name(path: KeyPath, _: object) -> str:
        name = to_name(path, sep)
        if name in path_by_name:
            raise make_collision_error(path_by_name[name], path, name)
        path_by_name[name] = path
        return name

    return map_with_path(assign_name, tree, is_leaf=is_empty_or_leaf if include_empty_nodes else None)


def make_collision_error(first: KeyPath, second: KeyPath, name: object) -> ValueError:
    return ValueError(f"the paths {tree_util.keystr(first)} and {tree_util.keystr(second)} both have the name {name!r}")


def _get_children(value: object) -> list[tuple[object, object]]:
    return [] if is_leaf_node(value) else flatten_one_level(value)[0]


def _resolve_path(tree: object, path: Path, sep: str) -> tuple[KeyPath, object]:
    keys = to_tuple_path(path, sep)
    if isinstance(path, str):
        return _resolve_name(tree, path, sep)
    key_path: KeyPath = ()
    for key in keys:
        matches = _find_child(tree, key)
        if not matches:
            raise _make_missing_path_error(keys, key_path, tree)
        if len(matches) > 1:
            raise make_collision_error((*key_path, matches[0][0]), (*key_path, matches[1][0]), key)
        key_path, tree = (*key_path, matches[0][0]), matches[0][1]
    return key_path, tree


def _find_child(value: Any, key: object) -> list[tuple[object, object]]:
    if type(value) in DICT_TYPES and key in value:
        return [(tree_util.DictKey(key), value[key])]
    if type(value) in SEQUENCE_TYPES and isinstance(key, int) and -len(value) <= key < len(value):
        return [(tree_util.SequenceKey(key % len(value)), value[key])]
    children = _get_children(value)
    exact = [pair for pair in children if get_plain_key(pair[0]) == key]
    # The keys of a flat dict represent every part as a string.
    return exact or [pair for pair in children if str(get_plain_key(pair[0])) == key]


def _resolve_name(tree: object, name: str, sep: str) -> tuple[KeyPath, object]:
    """Keys may contain `sep`, so search every child whose name is a prefix of the rest of `name`."""
    matches: list[tuple[KeyPath, object]] = []
    pending: list[tuple[KeyPath, object, str]] = [((), tree, name)]
    longest_match = pending[0]
    while pending and len(matches) < 2:
        key_path, value, suffix = current = pending.pop()
        if len(key_path) > MAX_DEPTH:
            raise make_depth_error()
        if len(suffix) < len(longest_match[2]):
            longest_match = current
        for entry, child in _get_children(value):
            part = str(get_plain_key(entry))
            if suffix == part:
                matches.append(((*key_path, entry), child))
            elif suffix.startswith(part + sep):
                pending.append(((*key_path, entry), child, suffix[len(part) + len(sep) :]))
    if len(matches) > 1:
        raise make_collision_error(matches[0][0], matches[1][0], name)
    if not matches and name:
        raise _make_missing_path_error(name, longest_match[0], longest_match[1])
    return matches[0] if matches else ((), tree)


def _make_missing_path_error(path: Path, key_path: KeyPath, value: object) -> ValueError:
    keys = [get_plain_key(entry) for entry, _ in _get_children(value)]
    description = "is a leaf" if is_leaf_node(value) else f"has keys {format_keys(keys)}"
    return ValueError(f"the path {path!r} does not exist: tree{tree_util.keystr(key_path)} {description}")
