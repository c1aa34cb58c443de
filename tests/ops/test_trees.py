"""Key order, static leaves, axes, lists of objects and other libraries' nodes, in every operation."""

import collections
import dataclasses
import enum
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stagedflow as sf

X = np.arange(3, dtype=np.float32)
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
Mode = enum.Enum("Mode", "TRAIN EVAL")

# Each applies a structure-preserving function to a pytree once.
APPLY_ONCE = {
    "cond": lambda f, x: sf.cond(True, f, f, x),
    "switch": lambda f, x: sf.switch(1, [lambda x: x, f], x),
    "scan": lambda f, x: sf.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "while_loop": lambda f, x: sf.while_loop(lambda c: c[0], lambda c: (False, f(c[1])), (True, x))[1],
    "fori_loop": lambda f, x: sf.fori_loop(0, 1, lambda _, c: f(c), x),
    "map_items": lambda f, x: sf.map_items(f, [x, x])[1],
    "custom_root": lambda f, x: sf.custom_root(lambda x: x, x, lambda _, x: f(x), lambda _, y: y),
    "custom_linear_solve": lambda f, x: sf.custom_linear_solve(lambda x: x, x, lambda _, b: f(b)),
}
LOOP_NAMES = ["scan", "while_loop", "fori_loop"]
parametrize_operations = pytest.mark.parametrize("apply_once", APPLY_ONCE.values(), ids=APPLY_ONCE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    content: Any


@jax.tree_util.register_pytree_node_class
class ArrayOnlyNode:
    """A node whose constructor accepts only arrays."""

    def __init__(self, value):
        assert isinstance(value, jax.Array | np.ndarray), value
        self.value = jnp.asarray(value, jnp.float32)

    def tree_flatten(self):
        return (self.value,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@parametrize_operations
def test_dicts_keep_their_order_at_any_depth(apply_once):
    keys = ["z", 7, Mode.TRAIN, ("a", 1), None]

    def double(tree):
        assert list(tree) == ["y", "x"]
        assert list(tree["y"].content) == keys
        return {"y": Box({key: 2 * value for key, value in tree["y"].content.items()}), "x": tree["x"]}

    result = apply_once(double, {"y": Box(dict(zip(keys, np.arange(5.0), strict=True))), "x": 1.0})
    assert list(result) == ["y", "x"]
    assert list(result["y"].content.items()) == list(zip(keys, range(0, 10, 2), strict=True))


@pytest.mark.parametrize("name", [*LOOP_NAMES, "switch", "custom_root"])
def test_keys_match_by_name_and_lists_match_tuples(name):
    result = APPLY_ONCE[name](lambda s: {"a": [s["a"][0] + 1], "b": (s["b"][0] * 2,)}, {"b": [5.0], "a": (1.0,)})
    assert list(result.items()) == [("b", [10]), ("a", (2,))]


def test_stacked_outputs_keep_the_order_of_the_body():
    xs = {"b": X, "a": -X}
    assert list(sf.scan(lambda _, x: (None, {"z": 1, **x}), None, xs)[1]) == ["z", "b", "a"]
    assert list(sf.map(lambda x: {"z": 1, **x}, xs, batch_size=2)) == ["z", "b", "a"]
    summed = sf.associative_scan(lambda p, q: {key: p[key] + q[key] for key in "ab"}, xs)
    assert [(key, value.tolist()) for key, value in summed.items()] == [("b", [0, 1, 3]), ("a", [0, -1, -3])]


def test_dict_subclasses_keep_their_type():
    init = collections.defaultdict(list, b=collections.OrderedDict(z=1, a=2))
    result = APPLY_ONCE["scan"](lambda s: s, init)
    assert (result.default_factory, result["b"]) == (list, init["b"])


LOWERING_SCRIPT = """
import enum, sys, jax, jax.numpy as jnp, stagedflow as sf
Mode = enum.Enum("Mode", "A B")
keys = list({"w", "bias", 7, Mode.A, Mode.B, ("t", 1), frozenset("xyz")})[:: int(sys.argv[1])]
size = lambda key: 3 if isinstance(key, frozenset) else len(str(key)) + (key is Mode.B) * 9
def run(x):
    step = lambda s: {key: jnp.sin(value) * size(key) for key, value in s.items()}
    state = sf.cond(x > 0, step, lambda s: s, dict.fromkeys(keys, x))
    state, ys = sf.scan(lambda s, _: (step(s), s), state, length=2)
    state = sf.while_loop(lambda s: s[7] < 1, step, state)
    return state["w"], state[Mode.B], sf.map(step, ys)[7], sf.map_items(step, [state, state])[0]["w"]
print(jax.jit(run).lower(1.0).as_text())
"""


def test_lowering_is_independent_of_hash_seed_and_dict_order():
    def lower(seed, direction):
        command, env = [sys.executable, "-c", LOWERING_SCRIPT, direction], {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.check_output(command, env=env, cwd=Path(sf.__file__).parents[1], text=True)

    module = lower("1", "1")
    assert "stablehlo.sine" in module
    assert module == lower("2", "-1")


@parametrize_operations
def test_static_leaves_pass_through(apply_once):
    statics = {"name": "run", "act": jnp.tanh, "mode": Mode.EVAL, "config": object(), "dtype": np.float32, "set": {1}}
    result = apply_once(lambda s: {**s, "x": s["act"](s["x"])}, {**statics, "x": X})
    assert_allclose(result.pop("x"), np.tanh(X), rtol=1e-6)
    assert result == statics


@pytest.mark.parametrize("name", [*LOOP_NAMES, "switch"])
def test_changed_static_leaf_is_rejected_with_its_path(name):
    with pytest.raises(TypeError, match=r"\['mode'\]: the static value <Mode.TRAIN: 1>.*Mode.EVAL"):
        APPLY_ONCE[name](lambda s: {"mode": Mode.EVAL}, {"mode": Mode.TRAIN})


def test_static_leaf_may_hold_an_array_of_an_outer_trace():
    apply = lambda _, s: (s[0], s[0](s[1]))
    assert jax.jit(lambda w: sf.fori_loop(0, 2, apply, (lambda x: x * w, 1.0))[1])(3.0) == 9


def test_static_leaves_of_xs_reach_every_step():
    assert sf.scan(lambda c, x: (c + len(x[0]) * x[1], x[0]), 0.0, ("ab", X)) == (6, "ab")


@parametrize_operations
def test_equinox_module_is_an_operand(apply_once):
    model = eqx.nn.MLP(3, 1, 2, 1, key=jax.random.key(0))
    doubled = apply_once(lambda m: jax.tree.map(lambda x: 2 * x if eqx.is_array(x) else x, m), model)
    assert_array_equal(doubled.layers[0].weight, 2 * model.layers[0].weight)
    assert doubled.activation is model.activation


def test_unhashable_callables_are_bodies():
    layer = eqx.nn.Linear(3, 3, key=jax.random.key(0))
    assert_allclose(sf.map(layer, GRID), jax.vmap(layer)(GRID), rtol=1e-5)
    gradient = jax.grad(lambda layer: sf.cond(True, layer, jnp.sin, X).sum())(layer)
    assert_array_equal(gradient.bias, [1, 1, 1])
    add = dataclasses.make_dataclass("Add", ["k"], namespace={"__call__": lambda self, _, x: x + self.k})
    assert sf.fori_loop(0, 2, add(3), 0) == 6


@parametrize_operations
def test_constructors_get_only_arrays(apply_once):
    assert_array_equal(apply_once(lambda c: ArrayOnlyNode(c.value + 1), ArrayOnlyNode(X)).value, X + 1)


@pytest.mark.parametrize("name", [*LOOP_NAMES, "switch"])
def test_constructors_get_only_arrays_for_an_error(name):
    with pytest.raises(TypeError, match=r"float32\[3\].*float32\[2\]"):
        APPLY_ONCE[name](lambda c: ArrayOnlyNode(c.value[:2]), ArrayOnlyNode(X))


def test_cyclic_operand_is_rejected():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ValueError, match="contains itself"):
        APPLY_ONCE["cond"](len, cycle)


@pytest.fixture
def counter():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))

    class Counter(nnx.Module):
        def __init__(self):
            self.count = nnx.Variable(jnp.zeros(()))

        def increment(self):
            self.count[...] += 1
            return self

    return Counter()


def test_nnx_update_that_is_returned_is_kept(counter):
    assert sf.fori_loop(0, 3, lambda _, c: c.increment(), counter).count[...] == 3
    assert sf.cond(True, lambda c: c.count[...], lambda c: 1.0, counter) == 0


def test_unreturned_nnx_update_is_rejected(counter):
    with pytest.raises(TypeError, match=r"(?s)model\['c'\]\.count.*Return the object"):
        sf.cond(True, lambda model: model["c"].increment().count[...], lambda model: 0.0, {"c": counter})


def test_only_the_unreturned_update_is_reported():
    def edit(kept, dropped):
        kept.content += 1
        dropped.content += 1
        return kept

    with pytest.raises(TypeError, match=r"it:\n  \* dropped \(a Box\)\n"):
        sf.cond(True, edit, edit, Box(0), Box(0))


def test_update_incorporated_in_a_new_object_is_accepted():
    def step(_, box):
        box.content += 1
        return Box(2 * box.content)

    assert sf.fori_loop(0, 2, step, Box(0)) == Box(6)


def test_body_may_edit_its_copy_of_a_dict_or_list():
    def total(state):
        state["xs"].append(state.pop("x"))
        return sum(state["xs"])

    state = {"xs": [1], "x": 2}
    assert sf.cond(True, total, total, state) == 3
    assert state == {"xs": [1], "x": 2}


@pytest.mark.parametrize("batch_size", [None, 2])
def test_map_axes(batch_size):
    xs = (GRID, {"row": X, "shift": X[:2]})
    f = lambda x: [x[0] + x[1]["shift"], x[1]["row"]]
    ys = sf.map(f, xs, batch_size=batch_size, in_axes=[-1, {"shift": None, "row": 0}], out_axes=(-1, 0))
    assert_array_equal(ys[0], GRID + X[:2, None])
    assert_array_equal(ys[1], X)


@pytest.mark.parametrize("jit", [True, False])
def test_scan_axes(jit):
    step = lambda c, x: (c + x[0] * x[1],) * 2
    with jax.disable_jit(not jit):
        _, ys = sf.scan(step, np.zeros(2), (GRID, 2.0), reverse=True, in_axes=(1, None), out_axes=1)
    assert_array_equal(ys, 2 * GRID[:, ::-1].cumsum(1)[:, ::-1])


def test_dataclass_prefixes():
    batch = chex.dataclass(type("Batch", (), {"__annotations__": {"rows": Any, "bias": Any}}))
    ys = sf.map(lambda b: b.rows + b.bias, batch(rows=GRID, bias=X), in_axes=batch(rows=0, bias=None))
    assert_array_equal(ys, GRID + X)
    assert_array_equal(sf.map(lambda b: Box(b.content), Box(GRID), in_axes=Box(1), out_axes=Box(1)).content, GRID)


def test_map_items_is_vectorized_and_differentiable():
    f = lambda items: sf.map_items(lambda item: item["a"] * item["b"], items)
    items = [{"a": 1.0, "b": 2.0}, {"b": 4.0, "a": 3.0}]
    assert (f(items), f([])) == ([2, 12], [])
    assert jax.grad(lambda items: f(items)[1])(items) == [{"a": 0, "b": 0}, {"a": 4, "b": 3}]
    assert "scan" not in str(jax.make_jaxpr(f)(items))
