import collections

import pytest

from stagedflow import tree
from stagedflow.tree._prefix import broadcast_to_leaves
from stagedflow.tree._structure import partition


def test_a_tree_and_a_leaf_are_both_prefixes(trees):
    for value in trees:
        assert repr(tree.broadcast_prefix(value, value)) == repr(value)
        assert tree.broadcast_prefix(5, value) == tree.map(lambda _: 5, value)


def test_lists_are_tuples_and_none_is_a_value():
    full = ((1, 2), collections.OrderedDict(z=[3], a=4))
    assert tree.broadcast_prefix([0, {"a": 1, "z": None}], full) == ((0, 0), {"z": [None], "a": 1})


def test_is_leaf():
    assert tree.broadcast_prefix([(0, 1)], [[5, 6]], is_leaf=lambda x: type(x) is tuple) == [[(0, 1), (0, 1)]]


def test_dataclass_prefixes(nodes):
    for make in (nodes.Point, nodes.State, lambda a, b: nodes.Batch(weight=b, inputs=a), lambda *xs: nodes.Bag([*xs])):
        assert tree.broadcast_prefix(make(0, None), make([7, 8], 9)) == make([0, 0], None)
    assert tree.broadcast_prefix(nodes.State(0, 1), nodes.State(7, 8, "other")) == nodes.State(0, 1, "other")


def test_values_follow_leaf_indices_and_skip_static_nodes():
    _, structure = partition({"z": 1, "mode": "train", "none": None, "a": 2}, lambda x: type(x) is int)
    assert broadcast_to_leaves({"z": 0, "a": None, "mode": 0, "none": 1}, structure, "in_axes", "xs") == [None, 0]


def test_every_mismatch_is_listed(spy):
    _, structure = tree.flatten(([1, 2], {"shift": 1, "scale": 2}, spy(1)))
    with pytest.raises(ValueError) as error:
        broadcast_to_leaves([[0], {"shift": (0, 0), "other": 0}, spy([0])], structure, "in_axes", "xs")
    for part in [
        "in_axes[0] is a list of length 1, but xs[0] is a list of length 2",
        "missing keys ['scale']; extra keys ['other']",
        "in_axes[1]['shift'] is a tuple of length 2, but xs[1]['shift'] is a leaf",
        "in_axes[2].value",
    ]:
        assert part in str(error.value)
    assert not spy.built
