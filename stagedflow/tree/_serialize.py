"""Trees as nested plain dicts and lists, in the form that `orbax.checkpoint.tree` uses."""

from typing import Any

from stagedflow.tree._flat_dict import make_key_mismatch_error
from stagedflow.tree._inspect import is_empty_node
from stagedflow.tree._readers import (
    ABSENT,
    BUILTIN_READERS,
    Children,
    Pairs,
    RegisteredNodePairs,
    add_reader,
    rebuild_container,
)
from stagedflow.tree._structure import MAX_DEPTH, KeyPath, make_depth_error

# Each traversal starts from the pair ("", tree), so that the root needs no special case.


def serialize(tree: object, keep_empty_nodes: bool = False) -> Any:
    """Convert a pytree to nested lists and dicts with string keys.

    Containers without leaves are dropped. In a list, `None` replaces a dropped item that precedes retained items.

    Args:
        tree: The pytree.
        keep_empty_nodes: Whether to keep empty nodes unchanged instead of dropping them.

    Returns:
        The nested lists and dicts, with the leaves of `tree`.

    Raises:
        ValueError: If two paths have the same name, or nothing remains to serialize.
    """
    readers = BUILTIN_READERS.copy()

    def visit(pairs: Pairs, is_list: bool, path: KeyPath) -> Any:
        """Serialize one container. The result is empty if all of its children are dropped."""
        serialized, dropped = {}, []
        for key, value in pairs:
            name = key if is_list or type(key) is str else str(key)
            if name in serialized:
                raise ValueError(f"two paths collide: both have the name {_format_path((*path, name))!r}")
            if (read := readers.get(type(value), ABSENT)) is ABSENT:
                read = add_reader(readers, value)
            if read is not None:
                if len(path) == MAX_DEPTH:
                    raise make_depth_error()
                inner = read(value)
                is_sequence = read is enumerate or (type(inner) is RegisteredNodePairs and inner.is_sequence)
                if (serialized_child := visit(inner, is_sequence, (*path, name))) or not keep_empty_nodes:
                    value = serialized_child or None
                    if not serialized_child:
                        dropped.append(name)
            serialized[name] = value
        for name in reversed(dropped):
            if not is_list or name == len(serialized) - 1:
                del serialized[name]
        return list(serialized.values()) if is_list else serialized

    if not (root := visit([("", tree)], False, ())):
        raise ValueError("the tree has no leaves, so nothing is left to serialize; pass keep_empty_nodes=True")
    return root[""]


def deserialize(serialized: object, target: object, keep_empty_nodes: bool = False) -> Any:
    """Rebuild a pytree from the result of `serialize`.

    Args:
        serialized: The nested lists and dicts.
        target: A pytree with the structure of the result.
        keep_empty_nodes: Whether the empty nodes of `target` are leaves, each of which needs a value.

    Returns:
        A pytree like `target` with the values of `serialized`.

    Raises:
        ValueError: If keys are missing or extra.
    """
    missing: list[str] = []
    extra: list[str] = []
    readers = BUILTIN_READERS.copy()

    def visit(pairs: Pairs, unused: Children, path: KeyPath) -> Children:
        """Return the new children of one container of `target`, removing them from `unused`."""
        filled, has_converted_keys = {}, False
        for key, template in pairs:
            stored = unused.pop(key, ABSENT)
            if stored is ABSENT and type(key) is not str:
                stored, has_converted_keys = unused.pop(str(key), ABSENT), True
            if (read := readers.get(type(template), ABSENT)) is ABSENT:
                read = add_reader(readers, template)
            # JSON converts `()` to `[]`, so if both sides are empty nodes, use the type in `target`.
            if read is None or (keep_empty_nodes and is_empty_node(template) and not is_empty_node(stored)):
                if stored is ABSENT:
                    missing.append(_format_path((*path, key)))
                filled[key] = stored
                continue
            if len(path) == MAX_DEPTH:
                raise make_depth_error()
            child_path = (*path, key)
            children = visit(
                inner := read(template),
                stored.copy() if type(stored) is dict else read_children(stored, child_path),
                child_path,
            )
            # After a missing key, skip constructors, which could receive `ABSENT`.
            filled[key] = (
                children if type(template) is dict or missing else rebuild_container(template, inner, children)
            )
        if has_converted_keys and len(set(map(str, filled))) < len(filled):
            serialize(target, keep_empty_nodes=True)  # raises, and names the paths that collide
        if unused:
            extra.extend(_format_path((*path, key)) for key in unused)
        return filled

    def read_children(stored: object, path: KeyPath) -> Children:
        if (read := readers.get(type(stored), ABSENT)) is ABSENT:
            read = add_reader(readers, stored)
        if read is not None:
            return dict(read(stored))
        if stored is not ABSENT:
            extra.append(_format_path(path))
        return {}

    tree = visit([("", target)], {"": serialized}, ())[""]
    if missing or extra:
        raise make_key_mismatch_error("the serialized tree", missing, extra)
    return tree


def _format_path(path: KeyPath) -> str:
    return ".".join(map(str, path[1:]))
