"""Iteration over containers as `(plain key, child)` pairs, without allocating key-path objects.

A traversal keeps a table from type to reader, with None for leaves. The table starts as a copy of `BUILTIN_READERS` and
lives for one call, because a class may be registered as a node at any time.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from stagedflow.tree._paths import INDEX_ENTRIES, get_plain_key
from stagedflow.tree._structure import DICT_TYPES, Node, flatten_node

Pairs = Iterable[tuple[Hashable, object]]
Children = dict[Hashable, object]
Reader = Callable[[Any], Pairs]
Readers = dict[type, Reader | None]

ABSENT: Any = object()
BUILTIN_READERS: Readers = {
    dict: dict.items,
    collections.OrderedDict: collections.OrderedDict.items,
    collections.defaultdict: dict.items,
    list: enumerate,
    tuple: enumerate,
    type(None): lambda _: (),
    **dict.fromkeys([bool, int, float, str, np.ndarray]),
}


class RegisteredNodePairs(list[tuple[Hashable, object]]):
    """The pairs of a registered node, with the metadata that rebuilds it."""

    def __init__(self, value: object) -> None:
        flattened = flatten_node(value)
        assert flattened is not None
        keys, aux, children = flattened
        super().__init__(zip(map(get_plain_key, keys), children, strict=True))
        self.node = Node(type(value), keys, aux, ())

    @property
    def is_sequence(self) -> bool:
        return all(isinstance(key, INDEX_ENTRIES) and get_plain_key(key) == i for i, key in enumerate(self.node.keys))


def add_reader(readers: Readers, value: Any) -> Reader | None:
    """Add the type of `value` to `readers`, and return its reader."""
    reader: Reader | None = None
    if (flattened := flatten_node(value)) is not None:
        is_namedtuple = flattened[2] is value
        reader = functools.partial(zip, value._fields) if is_namedtuple else RegisteredNodePairs
    readers[type(value)] = reader
    return reader


def rebuild_container(template: Any, pairs: Pairs, children: Children) -> object:
    """Build a container like `template`, whose reader returned `pairs`, from `children`."""
    node_type: Any = type(template)
    if node_type is list or node_type is tuple:
        return node_type(children.values())
    if type(pairs) is RegisteredNodePairs:
        return pairs.node.build([children[key] for key, _ in pairs])
    if node_type is collections.defaultdict:
        return collections.defaultdict(template.default_factory, children)
    if node_type in DICT_TYPES:
        return node_type(children)
    return None if template is None else node_type(*children.values())
