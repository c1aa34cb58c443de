import enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stagedflow import tree
from stagedflow.tree import _stack


def test_round_trip(full_trees):
    for value in full_trees[:20]:
        items = [tree.map(lambda x: x + i, value) for i in range(3)]
        assert repr(tree.map(int, tree.unstack(tree.stack(items)))) == repr(items)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_axis(axis):
    arrays = list(np.arange(24).reshape(4, 2, 3))
    stacked = tree.stack([{"x": x} for x in arrays], axis)
    assert_array_equal(stacked["x"], np.stack(arrays, axis))
    assert_array_equal([item["x"] for item in tree.unstack(stacked, axis)], arrays)


def test_order_and_static_leaves():
    mode = enum.IntEnum("Mode", "TRAIN").TRAIN
    stacked = tree.stack([{"z": 1, "f": len, "m": mode, "a": 2}, {"a": 4, "m": mode, "z": 3, "f": len}])
    assert list(stacked) == ["z", "f", "m", "a"]
    assert stacked["m"] is mode
    assert tree.unstack(stacked)[1] == {"z": 3, "f": len, "m": mode, "a": 4}


def test_scalars_take_the_dtype_of_their_column():
    with jax.numpy_dtype_promotion("strict"):
        assert tree.stack([1, jnp.bfloat16(2), 0.5]).dtype == jnp.bfloat16
        assert tree.stack([1, np.float16(2)]).dtype == jnp.float16
        assert tree.stack([True, np.False_]).dtype == bool
        assert tree.stack([1, 2.5]).weak_type


def test_random_keys():
    keys = [jax.random.key(0), jax.random.key(1)]
    assert tree.unstack(tree.stack(keys))[1] == keys[1]


def test_long_lists_are_processed_in_chunks(monkeypatch):
    monkeypatch.setattr(_stack, "CHUNK_SIZE", 3)
    items = tree.unstack(jnp.arange(11.0))
    assert_array_equal(items, np.arange(11))
    assert_array_equal(tree.stack(items), np.arange(11))
    reverse = lambda x: tree.stack(tree.unstack(x)[::-1]) @ jnp.arange(11.0)
    assert_array_equal(jax.jit(jax.grad(reverse))(jnp.ones(11)), np.arange(11)[::-1])


@pytest.mark.parametrize("outlier", [np.ones(3), np.ones(2, int), 1.0, "text", None, [np.ones(2)]])
def test_mismatched_item_is_reported(outlier):
    with pytest.raises(ValueError, match=r"items\[2\]\['a'\]: float32\[2\] \(in items\[0\]\)"):
        tree.stack([{"a": np.ones(2)}, {"a": jnp.ones(2)}, {"a": outlier}])


def test_scalar_does_not_hide_a_dtype_mismatch():
    with pytest.raises(ValueError, match=r"items\[2\]: float16\[\] \(in items\[1\]\) but float32"):
        tree.stack([0, np.float16(1), np.float32(2)])


def test_stack_leaves_calls_no_constructor(spy):
    (leaf,), structure = _stack.stack_leaves([spy(1), spy(2)])
    with pytest.raises(ValueError, match=r"items\[1\]\.value"):
        _stack.stack_leaves([spy("a"), spy("b")])
    assert not spy.built
    assert [item.value for item in _stack.unstack_leaves([leaf], structure)] == [1, 2]


def test_invalid_input():
    for call, message in [
        (lambda: tree.stack([]), "empty"),
        (lambda: tree.stack([{"a": 1}], axis=1), r"result\['a'\] has shape"),
        (lambda: tree.unstack({"a": 1}), r"tree\['a'\] has shape \(\)"),
        (lambda: tree.unstack({"a": "text"}), "no arrays"),
        (lambda: tree.unstack([np.ones(2), np.ones(3), np.ones(2)]), r"tree\[1\] has size 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="list of trees"):
        tree.stack({"a": 1})
    assert tree.unstack({"a": np.ones((0, 2))}) == []
