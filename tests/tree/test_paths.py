import collections
import random

import pytest
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from stagedflow import tree


def test_every_path_format_selects_its_leaf(trees):
    for value in trees[::3]:
        for path, leaf in tree.leaves_with_path(value):
            name = tree.to_name(path)
            for converted_path in (path, tree.to_tuple_path(path), name, tree.to_tuple_path(name)):
                assert tree.select(value, converted_path) is leaf
                assert tree.to_key_path(value, converted_path) == path


def test_conversions():
    path = (DictKey(7), SequenceKey(0), GetAttrKey("x"))
    assert tree.to_tuple_path(path) == (7, 0, "x")
    assert tree.to_name(path, sep="/") == "7/0/x"
    assert tree.to_tuple_path("") == ()


def test_select_subtrees():
    value = {"a.b": [1, 2], "c": None}
    assert tree.select(value, ()) is tree.select(value, "") is value
    assert tree.select(value, "a.b.1") == tree.select(value, ("a.b", -1)) == 2
    assert tree.select(value, "c") is None


@pytest.mark.parametrize("path", ["a.c", ("a", "c"), (DictKey("a"), SequenceKey(0))])
def test_missing_path_error_lists_existing_keys(path):
    value = {"a": collections.defaultdict(list, b=1)}
    with pytest.raises(ValueError, match=r"tree\['a'\] has keys \['b'\]"):
        tree.select(value, path)


def test_a_name_for_two_paths_is_an_error():
    value = {"a.b": 1, "a": {"b": 2}}
    for call in (lambda: tree.select(value, "a.b"), lambda: tree.param_names(value)):
        with pytest.raises(ValueError, match=r"both have the name 'a\.b'"):
            call()


def test_param_names():
    value = {"z": [1, None], "a": 2}
    assert list(tree.param_names(value).items()) == [("z", ["z.0", "z.1"]), ("a", "a")]
    assert tree.param_names(value, include_empty_nodes=False, sep="/") == {"z": ["z/0", None], "a": "a"}


def test_from_paths_in_any_order(trees):
    for value in trees:
        if pairs := tree.leaves_with_path(value):
            assert repr(tree.from_paths(pairs)) == repr(tree.serialize(value))
            random.Random(0).shuffle(pairs)
            assert tree.from_paths(pairs) == tree.serialize(value)
        assert repr(tree.from_paths(pairs, value)) == repr(value)


def test_from_plain_paths():
    assert tree.from_paths([(("a", 7), 1), (("b",), {})]) == {"a": {7: 1}, "b": {}}
    assert tree.from_paths([((), 1)]) == 1
    with pytest.raises(ValueError, match="no pairs"):
        tree.from_paths([])


@pytest.mark.parametrize(
    "paths",
    [
        [("a",), ("a",)],
        [("a",), ("a", "b")],
        [("a", "b"), ("a",)],
        [(), ("a",)],
        [(SequenceKey(0),), (DictKey("a"),)],
        [(DictKey(1), "a"), (DictKey("1"), "b")],
    ],
)
def test_colliding_paths(paths):
    with pytest.raises(ValueError, match="collide"):
        tree.from_paths([(path, {}) for path in paths])
