import json

import pytest

from stagedflow import tree


@pytest.mark.parametrize("keep", [False, True])
def test_round_trip_through_json(trees, keep):
    for value in [*trees, 3]:
        if keep or tree.leaves(value):
            stored = json.loads(json.dumps(tree.serialize(value, keep)))
            target = tree.map(lambda _: -1, value)
            assert repr(tree.deserialize(stored, target, keep)) == repr(value)
            assert repr(tree.deserialize(stored, target)) == repr(value)


def test_serialized_format(nodes):
    value = {"z": nodes.Point(1, (2,)), 7: nodes.Bag([3]), "b": nodes.Batch(inputs=4, weight=None)}
    assert repr(tree.serialize(value)) == repr({"z": {"y": 1, "x": [2]}, "7": [3], "b": {"inputs": 4}})
    assert tree.deserialize(tree.serialize(value), value) == value


def test_dropped_items_preserve_later_indices():
    assert tree.serialize([{}, 1, (), [None]]) == [None, 1]


def test_tree_without_leaves():
    with pytest.raises(ValueError, match="keep_empty_nodes"):
        tree.serialize({"a": None})
    assert tree.serialize({"a": None}, keep_empty_nodes=True) == {"a": None}


def test_kept_empty_nodes_count_as_leaves():
    assert tree.deserialize({"a": 1}, {"a": None}, keep_empty_nodes=True) == {"a": 1}
    with pytest.raises(ValueError, match="missing keys"):
        tree.deserialize({}, {"a": None}, keep_empty_nodes=True)


def test_lists_may_be_stored_as_dicts():
    assert tree.deserialize({"1": "b", "0": "a"}, (0, 0)) == ("a", "b")


def test_missing_and_extra_keys_are_listed(spy):
    with pytest.raises(ValueError) as error:
        tree.deserialize({"b": [1, 2], "c": 3, "d": 4}, {"a": spy(0), "b": [0], "c": None})
    assert str(error.value).endswith("missing keys:\n  * 'a.value'\nextra keys:\n  * 'b.1'\n  * 'c'\n  * 'd'")
    assert not spy.built


@pytest.mark.parametrize("inner", [{1: 0, "1": 0}, {"1": 0, 1: 0}, {1: None, "1": 0}])
def test_colliding_keys(inner):
    for call in (lambda: tree.serialize({"a": inner}), lambda: tree.deserialize({"a": {"1": 5}}, {"a": inner})):
        with pytest.raises(ValueError, match=r"both have the name 'a\.1'"):
            call()
