"""`stage` and `stage_branches`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun

import stagedflow as sf

X = np.arange(3, dtype=np.float32)


def test_staged_function_matches_the_original():
    w = jnp.full(3, 2.0)
    staged = sf.stage(lambda s, mode: {"z": s["b"] * w, "mode": mode, "a": s["a"] + 1}, {"b": X, "a": 1}, "train")
    assert [const is w for const in staged.consts] == [True]
    result = staged({"a": 5, "b": X + 1}, "train")
    assert list(result) == ["z", "mode", "a"]
    assert (result["z"].tolist(), result["mode"], result["a"]) == ([2, 4, 6], "train", 6)


@pytest.mark.parametrize("x", [X, jax.ShapeDtypeStruct((3,), np.float32), jax.typeof(X)], ids=type)
def test_arguments_may_be_abstract(x):
    staged = sf.stage(lambda s: s["x"].sum(), {"x": x})
    assert [aval.str_short() for aval in (*staged.jaxpr.in_avals, *staged.out_avals)] == ["float32[3]", "float32[]"]


def test_debug_info_names_arguments_and_results():
    def update(state, *rest):
        return {"loss": state["w"][0] * rest[0]}

    debug = sf.stage(update, {"w": [X, X]}, 1.0).jaxpr.jaxpr.debug_info
    assert debug.arg_names == ("state['w'][0]", "state['w'][1]", "rest[0]")
    assert debug.result_paths == ("result['loss']",)
    assert (debug.func_name, debug.func_filename) == ("update", __file__)


def test_captured_tracers_are_consts():
    def scaled(w):
        staged = sf.stage(lambda x: x * w, 1.0)
        assert staged.consts[0] is w
        return staged(3.0)

    assert jax.jit(jax.grad(scaled))(2.0) == 3


def test_branches_share_one_signature_and_one_copy_of_each_constant():
    a, b = jnp.ones(3), jnp.arange(3.0)
    branches = [lambda x: x + a, lambda x: x * b, lambda x: (b - a, x), lambda x: x]
    staged = sf.stage_branches(branches, X)
    assert list(map(id, staged.consts)) == [id(a), id(b)]
    for branch, jaxpr, tree in zip(branches, staged.jaxprs, staged.out_trees, strict=True):
        assert jaxpr.in_avals == staged.jaxprs[0].in_avals
        np.testing.assert_array_equal(tree.unflatten(jaxpr_as_fun(jaxpr)(*staged.consts, X)), branch(X))


def test_branches_share_one_copy_of_a_numpy_constant():
    table = np.arange(3.0)
    assert len(sf.stage_branches([lambda x: x + table, lambda x: x * table], X).consts) == 1


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_effects_index_the_refs_that_each_branch_uses(transform):
    def run(index):
        first, second = jax.new_ref(1.0), jax.new_ref(2.0)
        branches = [
            lambda: jax.ref.set(first, (), 10.0),
            lambda: jax.ref.set(second, (), first[()] + 20),
            lambda: None,
        ]
        assert len(sf.stage_branches(branches).consts) == 2
        sf.switch(index, branches)
        return first[()], second[()]

    assert [transform(run)(jnp.int32(i)) for i in range(3)] == [(10, 2), (1, 21), (1, 2)]


def test_a_repeated_branch_is_traced_once():
    calls = []
    branch = lambda x: calls.append(x.shape)
    assert len(sf.stage_branches([branch] * 5, X).jaxprs) == 5
    assert calls == [(3,)]


def test_changing_the_result_does_not_change_the_cache():
    w = jnp.ones(3)
    f = lambda x: x * w
    sf.stage(f, X).consts.clear()
    assert len(sf.stage(f, X).consts) == 1
