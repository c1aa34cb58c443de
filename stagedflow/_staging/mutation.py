"""Detection of in-place updates to an operand that the traced function does not return."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jax import Array, tree_util

from stagedflow._compat.avals import Tracer
from stagedflow._compat.jaxprs import Value
from stagedflow.tree._structure import DICT_TYPES, SEQUENCE_TYPES, Node, Structure, get_leaf_indices

# An attribute name, followed by the keys into the dicts, lists and tuples nested in that attribute.
AttributePath = tuple[Hashable, ...]

_CONTAINER_TYPES = frozenset({*DICT_TYPES, *SEQUENCE_TYPES})
_MAX_DEPTH = 8  # a container outside the pytree may be cyclic


def get_attributes(value: object) -> dict[str, Any]:
    """Return the contents of the `__dict__` and slots of `value`."""
    state: Any = object.__getstate__(value)
    if type(state) is tuple:
        return {**(state[0] or {}), **state[1]}
    return state or {}


def _iterate_contents(container: Any, attribute_path: AttributePath = ()) -> Iterator[tuple[AttributePath, Any]]:
    for key, item in container.items() if type(container) in DICT_TYPES else enumerate(container):
        if type(item) in _CONTAINER_TYPES and len(attribute_path) < _MAX_DEPTH:
            yield from _iterate_contents(item, (*attribute_path, key))
        else:
            yield (*attribute_path, key), item


class _NodeSnapshot(NamedTuple):
    argument_index: int
    node: Node
    value: object
    arrays: dict[AttributePath, Tracer]
    containers: set[Hashable]  # the attributes that are or contain containers of the pytree


class Update(NamedTuple):
    """An in-place assignment to an argument."""

    argument_index: int
    description: str  # the path of the object, and its type
    input_index: int | None  # the negative index of the replaced input, or None if the new value cannot equal it


class Arguments:
    """The arguments of one traced call, with a snapshot of each registered node's initial contents."""

    def __init__(self, structures: Sequence[Structure], leaves: Sequence[Array]) -> None:
        self._structures, self._leaves = structures, leaves
        self._snapshots: list[_NodeSnapshot] = []
        self.values: list[object] = []
        start = 0
        for structure in structures:
            self.values.append(self._build_node(structure.root, leaves[start : start + structure.num_leaves]))
            start += structure.num_leaves

    def _build_node(self, node: Node | int, leaves: Sequence[Array]) -> object:
        if isinstance(node, int):
            return leaves[node]
        children = [leaves[child] if type(child) is int else self._build_node(child, leaves) for child in node.children]
        value = node.build(children)
        if node.is_registered and not isinstance(value, tuple):
            state, child_ids = get_attributes(value), set(map(id, children))
            input_ids = child_ids | {id(item) for _, item in _iterate_contents(children)}
            arrays = {
                attribute_path: x
                for attribute_path, x in _iterate_contents(state)
                if id(x) in input_ids and isinstance(x, Tracer)
            }
            containers = {attribute_path[0] for attribute_path in arrays} | {
                name for name, item in state.items() if id(item) in child_ids
            }
            self._snapshots.append(_NodeSnapshot(len(self.values), node, value, arrays, containers))
        return value

    def find_unreturned_updates(
        self, out_leaves: Sequence[Array], out_tree: Structure
    ) -> tuple[list[Update], list[Value]]:
        """Return the updates that no returned object contains, and their new values, with 0 for a non-tracer."""
        current_contents = [dict(_iterate_contents(get_attributes(snapshot.value))) for snapshot in self._snapshots]
        changes = [
            (snapshot, snapshot.arrays.get(attribute_path), new)
            for snapshot, contents in zip(self._snapshots, current_contents, strict=True)
            for attribute_path, new in contents.items()
            if new is not snapshot.arrays.get(attribute_path)
            and (
                attribute_path in snapshot.arrays
                or (attribute_path[0] in snapshot.containers and isinstance(new, Tracer))
            )
        ]
        if not changes:
            return [], []
        nodes = [node for _, node in out_tree.walk() if isinstance(node, Node) and node.is_registered]
        get_leaf_ids = lambda node: [id(out_leaves[i]) for i in get_leaf_indices(node)]
        returned = {leaf for node in nodes for leaf in get_leaf_ids(node)}
        # A new object of the same type is assumed to incorporate the update.
        current_ids = {id(item) for contents in current_contents for item in contents.values()}
        rebuilt = {node.type for node in nodes if not current_ids.issuperset(get_leaf_ids(node))}
        paths = {id(node): path for structure in self._structures for path, node in structure.walk()}
        input_indices = {id(leaf): i for i, leaf in enumerate(self._leaves, -len(self._leaves))}
        updates, values = [], list[Value]()
        for snapshot, old, new in changes:
            if id(new) not in returned and snapshot.node.type not in rebuilt and tree_util.all_leaves([new]):
                description = f"{tree_util.keystr(paths[id(snapshot.node)])} (a {snapshot.node.type.__name__})"
                is_traced = isinstance(new, Tracer)
                updates.append(
                    Update(snapshot.argument_index, description, input_indices.get(id(old)) if is_traced else None)
                )
                values.append(new if is_traced else 0)
        return updates, values
