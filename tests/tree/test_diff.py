import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stagedflow import tree


def test_a_tree_matches_itself_with_other_values(trees):
    for value in trees:
        tree.assert_match(value, tree.map(lambda x: x + 1, value))


def test_every_kind_of_difference(nodes):
    x = np.ones(2, np.float32)
    a = {"n": [1], "l": [1], "k": {"p": 1}, "m": nodes.State(1, 1), "s": "on", "t": x, "d": x, "e": None}
    b = {"n": (1,), "l": [], "k": {"q": 1}, "m": nodes.State(1, 1, "b"), "s": "off", "t": x[:1], "d": x > 0, "e": x}
    differences = {tree.to_name(d.path): d for d in tree.diff(a, b)}
    kinds = dict(n="node", l="length", k="keys", m="metadata", s="static", t="type", d="type", e="node")
    assert {name: d.kind for name, d in differences.items()} == kinds
    assert (differences["k"].missing, differences["k"].extra) == (("p",), ("q",))
    assert (differences["t"].expected, differences["t"].actual) == ("float32[2]", "float32[1]")


def test_leaf_types():
    assert not tree.diff(jax.ShapeDtypeStruct((2,), jnp.float32), np.ones(2))
    assert not tree.diff(1.0, jnp.bfloat16(2))
    assert not tree.diff(jax.random.key(0), jax.random.key(1))
    for a, b in [(1, 1.0), (True, 1), (1, "1"), (np.float64(1), np.float32(1)), (jax.random.key(0), 0)]:
        assert [d.kind for d in tree.diff(a, b)] == ["type"]


def test_is_leaf_stops_the_comparison():
    assert not tree.diff({"a": [1]}, {"a": [1, 2]}, is_leaf=lambda x: isinstance(x, list))


def test_assert_match_lists_paths():
    with pytest.raises(AssertionError, match=r"\['a'\]\[0\]: int32\[\] \(expected\) but float32\[2\] \(actual\)"):
        tree.assert_match({"a": [1]}, {"a": [np.ones(2)]})
