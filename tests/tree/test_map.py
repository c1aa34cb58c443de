import pytest

from stagedflow import tree


def test_identity(trees):
    for value in trees:
        assert repr(tree.map(lambda _, b: b, value, value)) == repr(value)


def test_keys_match_by_name_and_the_first_tree_sets_the_order():
    result = tree.map(lambda a, b: a + b, {"z": 1, 7: 2}, {7: 20, "z": 10})
    assert list(result.items()) == [("z", 11), (7, 22)]


def test_first_tree_may_be_a_prefix_of_the_others(spy):
    node = spy(1)
    assert tree.map(lambda _, b: b, [0, 0, 0], [node, None, {"a": 1}]) == [node, None, {"a": 1}]
    assert not spy.built


def test_with_path_and_is_leaf():
    f = lambda path, a, b: (tree.to_name(path), a, b)
    result = tree.map_with_path(f, {"a": [None]}, {"a": [2]}, is_leaf=lambda x: x is None)
    assert result == {"a": [("a.0", None, 2)]}


@pytest.mark.parametrize("other", [{"b": 1}, {"b": 1, "c": 2, "d": 3}, [1, 2], 3, None])
def test_mismatch_is_reported_before_f_runs(other):
    with pytest.raises(ValueError, match=r"\['a'\]: .*rest\[1\]"):
        tree.map(pytest.fail, {"a": {"b": 1, "c": 2}}, {"a": {"c": 1, "b": 2}}, {"a": other})
