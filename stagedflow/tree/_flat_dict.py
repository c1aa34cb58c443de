"""Trees as flat dicts, with the keys that `orbax.checkpoint.tree` uses."""

from collections.abc import Mapping, Sequence
from typing import Any

from stagedflow.tree._inspect import is_empty_node, is_empty_or_leaf, is_leaf_node
from stagedflow.tree._map import leaves_with_path
from stagedflow.tree._match import format_bullets, format_short
from stagedflow.tree._paths import check_separator, make_collision_error, to_flat_key
from stagedflow.tree._readers import ABSENT, BUILTIN_READERS, Children, Pairs, add_reader, rebuild_container
from stagedflow.tree._structure import MAX_DEPTH, IsLeaf, check_is_leaf, make_depth_error, require_argument

Key = Any  # a tuple of strings, or one string if there is a separator

# Each traversal starts from the pair ("", tree), so that the root needs no special case.


def is_flat_dict(tree: object) -> bool:
    """Return whether `tree` is a dict whose values are all leaves.

    Args:
        tree: The value to test.
    """
    return isinstance(tree, dict) and all(map(is_leaf_node, tree.values()))


def to_flat_dict(
    tree: object, sep: str | None = None, keep_empty_nodes: bool = False, is_leaf: IsLeaf = None
) -> dict[Key, Any]:
    """Flatten a pytree to a dict from paths to leaves.

    Args:
        tree: The pytree.
        sep: The separator that joins each path into one string. If None, keys are tuples of strings.
        keep_empty_nodes: Whether empty nodes such as `None` and `{}` are leaves. Ignored if `is_leaf` is given.
        is_leaf: A predicate for subtrees to treat as leaves.

    Returns:
        The leaves by path, in insertion order.

    Raises:
        ValueError: If two paths have the same key.
    """
    check_is_leaf(is_leaf)
    if sep is not None:
        check_separator(sep)
    keep_empty = keep_empty_nodes and is_leaf is None
    flat: dict[Key, Any] = {}
    readers = BUILTIN_READERS.copy()

    def visit(pairs: Pairs, prefix: Key, depth: int) -> bool:
        """Add the leaves under `pairs` to `flat`, and return whether `pairs` was nonempty."""
        name = ABSENT
        for name, value in pairs:
            text = name if type(name) is str else str(name)
            key: Key = prefix + text if sep else (prefix + (text,) if depth else ())  # noqa: RUF005 (it is faster)
            if (read := readers.get(type(value), ABSENT)) is ABSENT:
                read = add_reader(readers, value)
            if read is not None and (is_leaf is None or not is_leaf(value)):
                if depth == MAX_DEPTH:
                    raise make_depth_error()
                if visit(read(value), key + sep if sep and depth else key, depth + 1) or not keep_empty:
                    continue
            if key in flat:
                raise _make_duplicate_key_error(tree, key, sep, is_empty_or_leaf if keep_empty else is_leaf)
            flat[key] = value
        return name is not ABSENT

    visit([("", tree)], "", 0)
    return flat


def from_flat_dict(
    flat_dict: Mapping[Key, object],
    target: object = None,
    sep: str | None = None,
    *,
    keep_empty_nodes: bool = False,
    is_leaf: IsLeaf = None,
    inplace: bool = False,
) -> Any:
    """Rebuild a pytree from the result of `to_flat_dict`.

    Args:
        flat_dict: The leaves by path.
        target: A pytree with the structure of the result. If None, the result is nested dicts.
        sep: The separator in the keys, or None if they are tuples.
        keep_empty_nodes: Whether the empty nodes of `target` are leaves. Ignored if `is_leaf` is given.
        is_leaf: A predicate for subtrees of `target` to treat as leaves.
        inplace: Whether to clear `flat_dict` on success.

    Returns:
        The pytree.

    Raises:
        ValueError: If keys collide, or do not match the paths of `target`.
    """
    check_is_leaf(is_leaf)
    require_argument("flat_dict", flat_dict, isinstance(flat_dict, (dict, Mapping)), "a mapping")
    if inplace and not isinstance(flat_dict, dict):
        raise ValueError(f"inplace needs a dict, but flat_dict is of type {type(flat_dict).__name__}")
    if sep is not None:
        check_separator(sep)
    if target is None:
        tree = _build_nested_dicts(flat_dict, sep)
    else:
        tree = _fill_target(flat_dict, target, sep, keep_empty_nodes and is_leaf is None, is_leaf)
    if inplace and isinstance(flat_dict, dict):
        flat_dict.clear()
    return tree


def make_key_mismatch_error(subject: str, missing: Sequence[Key], extra: Sequence[Key]) -> ValueError:
    sections = [
        f"\n{kind} keys:\n{format_bullets(keys, repr)}"
        for kind, keys in [("missing", missing), ("extra", extra)]
        if keys
    ]
    return ValueError(f"{subject} does not match the target{''.join(sections)}")


def _make_duplicate_key_error(tree: object, key: object, sep: str | None, is_leaf: IsLeaf) -> ValueError:
    get_key = lambda path: sep.join(to_flat_key(path)) if sep else to_flat_key(path)
    first, second, *_ = (path for path, _ in leaves_with_path(tree, is_leaf) if get_key(path) == key)
    return make_collision_error(first, second, key)


def _fill_target(flat: Mapping[Key, object], target: object, sep: str | None, keep_empty: bool, is_leaf: IsLeaf) -> Any:
    unused = dict(flat)
    missing: list[Key] = []
    empty_nodes: set[Key] = set()
    readers = BUILTIN_READERS.copy()

    def visit(pairs: Pairs, prefix: Key, depth: int) -> Children:
        filled = {}
        for name, value in pairs:
            text = name if type(name) is str else str(name)
            key: Key = prefix + text if sep else (prefix + (text,) if depth else ())  # noqa: RUF005 (it is faster)
            if (read := readers.get(type(value), ABSENT)) is ABSENT:
                read = add_reader(readers, value)
            if read is not None and (is_leaf is None or not is_leaf(value)):
                if depth == MAX_DEPTH:
                    raise make_depth_error()
                children = visit(inner := read(value), key + sep if sep and depth else key, depth + 1)
                if children or not keep_empty:
                    if not children:
                        empty_nodes.add(key)
                    # After a missing key, skip constructors, which could receive `ABSENT`.
                    filled[name] = (
                        children if type(value) is dict or missing else rebuild_container(value, inner, children)
                    )
                    continue
            filled[name] = leaf = unused.pop(key, ABSENT)
            if leaf is ABSENT:
                missing.append(key)
        return filled

    tree = visit([("", target)], "", 0)[""]
    if missing:
        to_flat_dict(target, sep, keep_empty, is_leaf)  # raises if a key is "missing" because two paths share it
    extra = [key for key, value in unused.items() if not (key in empty_nodes and is_empty_node(value))]
    if missing or extra:
        raise make_key_mismatch_error("flat_dict", missing, extra)
    return tree


def _build_nested_dicts(flat: Mapping[Key, object], sep: str | None) -> Any:
    if sep is None and len(flat) == 1 and () in flat:
        return flat[()]
    tree: dict[Key, Any] = {}
    key_type: Any = str if sep else tuple
    is_single_character = sep is not None and len(sep) == 1  # a longer `sep` can overlap itself, so needs `split`
    dict_leaves: set[int] = set()  # leaves that are dicts must not be mutated
    parent, parent_path = tree, None
    for key, value in flat.items():
        if type(key) is not key_type and not isinstance(key, key_type):
            expected = "strings" if sep else "tuples when sep is not given"
            raise TypeError(f"the keys of flat_dict must be {expected}, but one is {format_short(key)}")
        if is_single_character:
            path, nested, last = key.rpartition(sep)
            path = path if nested else ()
        elif parts := key.split(sep) if sep else key:
            path, last = parts[:-1], parts[-1]
        else:
            raise _make_overlap_error(flat, key, sep)
        # Siblings are usually adjacent, so only the first descends from the root.
        if path != parent_path:
            parent, parent_path = tree, path
            if len(parts := path.split(sep) if type(path) is str else path) >= MAX_DEPTH:
                raise make_depth_error()
            for part in parts:
                if part in parent:
                    parent = parent[part]
                    if type(parent) is not dict or (dict_leaves and id(parent) in dict_leaves):
                        raise _make_overlap_error(flat, key, sep)
                else:
                    parent[part] = parent = {}
        if last in parent:
            raise _make_overlap_error(flat, key, sep)
        parent[last] = value
        if type(value) is dict:
            dict_leaves.add(id(value))
    return tree


def _make_overlap_error(flat: Mapping[Key, object], key: Key, sep: str | None) -> ValueError:
    def overlaps(other: Key) -> bool:
        parts, other_parts = (key.split(sep), other.split(sep)) if sep else (key, other)
        return other != key and all(a == b for a, b in zip(parts, other_parts, strict=False))

    other = next(other for other in flat if isinstance(other, str if sep else tuple) and overlaps(other))
    return ValueError(f"the keys {other!r} and {key!r} collide: one is a leaf where the other needs a container")
