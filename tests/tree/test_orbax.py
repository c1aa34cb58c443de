"""The flat and serialized formats are interchangeable with Orbax's."""

import pytest

from stagedflow import tree

orbax = pytest.importorskip("orbax.checkpoint.tree")


@pytest.mark.parametrize("sep", [None, "/"])
@pytest.mark.parametrize("keep", [False, True])
def test_flat_dicts(trees, sep, keep):
    for value in [*trees, 3]:
        expected, actual = orbax.to_flat_dict(value, sep, keep), tree.to_flat_dict(value, sep, keep)
        assert actual == expected
        assert repr(tree.from_flat_dict(expected, value, sep)) == repr(value)
        assert orbax.from_flat_dict(actual, value, sep) == value
        assert tree.from_flat_dict(expected, sep=sep) == orbax.from_flat_dict(expected, sep=sep)


@pytest.mark.parametrize("keep", [False, True])
def test_serialized_trees(trees, full_trees, keep):
    # Orbax fails on a dropped list item that has others after it.
    for value in [*(trees if keep else full_trees), {"a": [1, None], "b": {"c": ()}}, 3]:
        expected, actual = orbax.serialize_tree(value, keep), tree.serialize(value, keep)
        assert actual == expected
        assert repr(tree.deserialize(expected, value, keep)) == repr(value)
        assert orbax.deserialize_tree(actual, value, keep) == value


@pytest.mark.parametrize("include", [False, True])
def test_param_names(trees, include):
    for value in trees:
        expected = orbax.get_param_names(value, include_empty_nodes=include)
        assert tree.param_names(value, include_empty_nodes=include) == expected
