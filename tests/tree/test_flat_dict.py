import jax
import pytest

from stagedflow import tree


@pytest.mark.parametrize("sep", [None, ".", "__"])
@pytest.mark.parametrize("keep", [False, True])
def test_round_trip(trees, sep, keep):
    for value in [*trees, 3, {}]:
        flat = tree.to_flat_dict(value, sep, keep)
        assert list(flat.values()) == tree.leaves(value, tree.is_empty_or_leaf if keep else None)
        assert repr(tree.from_flat_dict(flat, value, sep)) == repr(value)
        assert repr(tree.from_flat_dict(flat, value, sep, keep_empty_nodes=keep)) == repr(value)
        assert list(tree.to_flat_dict(tree.from_flat_dict(flat, sep=sep), sep, keep).items()) == list(flat.items())


def test_is_leaf():
    value, is_list = {"a": [1, 2], "b": None}, lambda x: isinstance(x, list)
    assert tree.to_flat_dict(value, ".", is_leaf=is_list) == {"a": [1, 2]}
    assert tree.from_flat_dict({"a": [3]}, value, ".", is_leaf=is_list) == {"a": [3], "b": None}


def test_is_flat_dict():
    assert tree.is_flat_dict({"a": 1})
    assert not any(map(tree.is_flat_dict, [{"a": [1]}, [1]]))


@pytest.mark.parametrize(("value", "sep"), [({"a.b": 1, "a": {"b": 2}}, "."), ({1: 1, "1": 2}, None)])
def test_colliding_paths(value, sep):
    for call in (lambda: tree.to_flat_dict(value, sep), lambda: tree.from_flat_dict({"a.b": 1}, value, sep)):
        with pytest.raises(ValueError, match=r"the paths \[.*\] and \[.*\] both have the name"):
            call()


@pytest.mark.parametrize("flat", [{"a": 1, "a.b": 2}, {"a.b": 2, "a": 1}, {"a": {}, "a.b": 2}, {"a": None, "a.b.c": 2}])
def test_a_key_cannot_be_leaf_and_container(flat):
    before = repr(flat)
    with pytest.raises(ValueError, match="collide"):
        tree.from_flat_dict(flat, sep=".")
    assert repr(flat) == before


def test_missing_and_extra_keys_are_listed(spy):
    with pytest.raises(ValueError) as error:
        tree.from_flat_dict({"c": 1, "d": 2}, {"a": spy(0), "b": 0, "c": None}, ".")
    assert str(error.value).endswith("missing keys:\n  * 'a.value'\n  * 'b'\nextra keys:\n  * 'c'\n  * 'd'")
    assert not spy.built


def test_inplace_empties_the_dict_only_on_success():
    flat = {("a",): 1}
    with pytest.raises(ValueError):
        tree.from_flat_dict(flat, {"a": 0, "b": 0}, inplace=True)
    assert tree.from_flat_dict(flat, inplace=True) == {"a": 1}
    assert flat == {}


def test_invalid_keys_and_separators():
    with pytest.raises(TypeError, match="tuples when sep is not given"):
        tree.from_flat_dict({"a.b": 1})
    with pytest.raises(ValueError, match="collide"):
        tree.from_flat_dict({(): 1, ("a",): 2})
    with pytest.raises(ValueError, match="sep must not be empty"):
        tree.to_flat_dict({"a": 1}, sep="")


def test_a_class_may_be_registered_after_it_was_a_leaf():
    class LateRegistered:
        pass

    assert list(tree.to_flat_dict([LateRegistered()], ".")) == ["0"]
    jax.tree_util.register_pytree_node(LateRegistered, lambda _: ([1], None), lambda *_: LateRegistered())
    assert list(tree.to_flat_dict([LateRegistered()], ".")) == ["0.0"]


@pytest.mark.parametrize("sep", [".", "__"])
def test_empty_keys_and_keys_that_start_like_the_separator_round_trip(sep):
    nested = {"": {"a": 1, "": {"": 2}}, "a": {"_b": 3}, "c": 4}
    assert tree.from_flat_dict(tree.to_flat_dict(nested, sep), sep=sep) == nested
