import dataclasses
import enum
import itertools

import jax
import numpy as np
import pytest
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from stagedflow import tree
from stagedflow.tree._match import are_values_equal, format_bullets, match_structures
from stagedflow.tree._order import argsort_keys
from stagedflow.tree._structure import MAX_DEPTH, partition

is_int = lambda x: type(x) is int


class Color(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True)
class Tag:
    name: str


def test_round_trip_keeps_types_and_order(trees):
    for value in trees:
        leaves, structure = tree.flatten(value)
        assert repr(tree.unflatten(structure, leaves)) == repr(value)
        assert sorted(leaves) == sorted(jax.tree.leaves(value))


def test_leaves_and_paths_are_in_insertion_order(nodes):
    assert tree.leaves_with_path({"z": nodes.Point(1, [2]), 7: 3}) == [
        ((DictKey("z"), GetAttrKey("y")), 1),
        ((DictKey("z"), GetAttrKey("x"), SequenceKey(0)), 2),
        ((DictKey(7),), 3),
    ]


def test_wrong_number_of_leaves():
    with pytest.raises(ValueError, match="2 leaves, but 1"):
        tree.unflatten(tree.flatten([1, 2])[1], [1])


def test_partition_ignores_insertion_order_and_keeps_static_values():
    value = {"z": 1, "mode": "train", "a": {"y": 2, "b": 3}}
    leaves, structure = partition(value, is_int)
    assert leaves == [3, 2, 1]
    assert repr(structure.unflatten(leaves)) == repr(value)
    assert [tree.to_name(path) for path in structure.paths()] == ["a.b", "a.y", "z"]


def test_key_order_ignores_insertion_order():
    keys = ["b", 7, 2.5, b"x", (1, "a"), ("a", 1), frozenset("ab"), None, *Color, Tag("p"), Tag("q"), int, len]
    for triple in itertools.combinations(keys, 3):
        assert len({tuple(p[i] for i in argsort_keys(p)) for p in itertools.permutations(triple)}) == 1


def test_unsortable_keys_keep_insertion_order():
    assert argsort_keys([object() for _ in range(20)]) == list(range(20))


def test_match_pairs_leaves_by_name():
    a, b = tree.flatten({"p": 0, "q": (0, 0)})[1], tree.flatten({"q": [0, 0], "p": 0})[1]
    assert match_structures(a, b).indices == [2, None, None]
    assert match_structures(a, b, lists_are_tuples=True).indices == [2, 0, 1]


def test_match_compares_static_values():
    (difference,) = match_structures(partition(["a", 1], is_int)[1], partition(["b", 1], is_int)[1]).differences
    assert (difference.path, difference.kind) == ((SequenceKey(0),), "static")


def test_equality_compares_nested_arrays():
    assert are_values_equal((np.ones(2), 1), (np.ones(2), 1))
    assert not are_values_equal((np.ones(2), 1), (np.zeros(2), 1))


def test_long_lists_are_truncated():
    assert format_bullets(range(25)).endswith("* 9\n  * ... and 15 more")


def test_inspection(nodes):
    empty = [None, {}, (), [], nodes.Nothing(), nodes.Bag([])]
    assert all(tree.is_empty_node(x) and tree.is_empty_or_leaf(x) and not tree.is_leaf_node(x) for x in empty)
    assert all(tree.is_leaf_node(x) and not tree.is_empty_node(x) for x in [0, "", np.zeros(0)])
    assert not tree.is_empty_or_leaf([None])
    pairs, structure = tree.flatten_one_level({"z": [1], "a": None})
    assert pairs == [(DictKey("z"), [1]), (DictKey("a"), None)]
    assert list(structure.unflatten([5, 6]).items()) == [("z", 5), ("a", 6)]
    with pytest.raises(ValueError, match="is a leaf"):
        tree.flatten_one_level(3)


TRAVERSALS = {
    "flatten": tree.flatten,
    "map": lambda t: tree.map(max, t, t),
    "diff": lambda t: tree.diff(t, t),
    "broadcast_prefix": lambda t: tree.broadcast_prefix(t, t),
    "stack": lambda t: tree.unstack(tree.stack([t, t])),
    "param_names": tree.param_names,
    "flat_dict": lambda t: tree.from_flat_dict(tree.to_flat_dict(t)),
    "from_flat_dict": lambda t: tree.from_flat_dict({("0",) * MAX_DEPTH: 1}, t),
    "serialize": tree.serialize,
    "deserialize": lambda t: tree.deserialize(t, t),
}


@pytest.mark.parametrize("traverse", TRAVERSALS.values(), ids=TRAVERSALS)
def test_depth_limit(traverse):
    deep, cycle = 1, []
    cycle += [cycle, cycle]
    for _ in range(MAX_DEPTH):
        deep = [deep]
    traverse(deep)
    for invalid in ([deep], cycle):
        with pytest.raises(ValueError, match="contains itself"):
            traverse(invalid)


def test_paths_beyond_the_depth_limit():
    path = ("a",) * 10_000
    for build in (lambda: tree.from_flat_dict({path: 1}), lambda: tree.from_paths([(path, 1)])):
        with pytest.raises(ValueError, match="levels deep"):
            build()
