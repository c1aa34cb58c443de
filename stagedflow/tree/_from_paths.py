"""Building a tree from its leaves and their paths."""

from collections.abc import Iterable, Sequence
from typing import Any

from jax import tree_util

from stagedflow.tree._flat_dict import from_flat_dict
from stagedflow.tree._match import format_short
from stagedflow.tree._paths import INDEX_ENTRIES, get_plain_key, to_flat_key, to_name
from stagedflow.tree._structure import MAX_DEPTH, SEQUENCE_TYPES, make_depth_error, require_argument

Pair = tuple[Sequence[object], object]


def from_paths(pairs: Iterable[Pair], target: object = None) -> Any:
    """Build a pytree from paths and leaves.

    Without a target, index entries create lists, with `None` in any gaps, and all other entries create dicts. As in
    `serialize`, the key of a `DictKey` becomes a string. The parts of a plain tuple are unchanged.

    Args:
        pairs: `(path, leaf)` pairs in any order.
        target: A pytree with the structure of the result, or None.

    Returns:
        The pytree.

    Raises:
        ValueError: If paths collide or do not match `target`, or if there is neither a pair nor a target.
    """
    require_argument("pairs", pairs, isinstance(pairs, Iterable), "a list of (path, leaf) pairs")
    pairs = list(pairs)
    for i, pair in enumerate(pairs):
        require_argument(f"pairs[{i}]", pair, isinstance(pair, tuple | list) and len(pair) == 2, "a pair (path, leaf)")
        if not isinstance(pair[0], SEQUENCE_TYPES):
            raise TypeError(f"a path must be a tuple of keys, but is {format_short(pair[0])}")
        if len(pair[0]) > MAX_DEPTH:
            raise make_depth_error()
    if target is not None:
        return _fill_target(target, pairs)
    if not pairs:
        raise ValueError("there are no pairs, so the tree could be any empty container; pass a target")
    return _build_subtree(pairs, 0)


def _build_subtree(pairs: Sequence[Pair], depth: int) -> object:
    """Build the subtree below the first `depth` path entries, which all of `pairs` share."""
    first, leaf = pairs[0]
    if len(first) == depth:
        if len(pairs) > 1:
            raise _make_collision_error(first, pairs[1][0])
        return leaf
    is_list = isinstance(first[depth], INDEX_ENTRIES)
    groups: dict[Any, list[Pair]] = {}
    for path, leaf in pairs:
        if len(path) == depth or isinstance(path[depth], INDEX_ENTRIES) != is_list:
            raise _make_collision_error(first, path)
        key = get_plain_key(path[depth])
        if is_list and key < 0:
            raise ValueError(f"the path {to_name(path)!r} has a negative index")
        group = groups.setdefault(str(key) if isinstance(path[depth], tree_util.DictKey) else key, [])
        if group and get_plain_key(group[0][0][depth]) != key:
            raise _make_collision_error(group[0][0], path)
        group.append((path, leaf))
    children = {name: _build_subtree(group, depth + 1) for name, group in groups.items()}
    return [children.get(i) for i in range(max(children) + 1)] if is_list else children


def _fill_target(target: object, pairs: Sequence[Pair]) -> object:
    by_key: dict[tuple[str, ...], Pair] = {}
    for path, leaf in pairs:
        if (key := to_flat_key(path)) in by_key:
            raise _make_collision_error(by_key[key][0], path)
        by_key[key] = path, leaf
    return from_flat_dict({key: leaf for key, (_, leaf) in by_key.items()}, target)


def _make_collision_error(first: Sequence[object], second: Sequence[object]) -> ValueError:
    return ValueError(f"the paths {tuple(first)!r} and {tuple(second)!r} collide")
