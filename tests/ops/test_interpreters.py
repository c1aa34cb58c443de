"""Interpreters and checkers that support only lax's primitives work on stagedflow's operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quax
from jax import lax
from jax.experimental import jet, sparse
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose

import stagedflow as sf


def apply_in_scan(flow, f, x):
    return flow.scan(lambda c, _: (f(c), None), x, length=2)[0]


def apply_in_fori_loop(flow, f, x):
    return flow.fori_loop(0, 2, lambda _, c: f(c), x)


def apply_in_while_loop(flow, f, x):
    def step(carry):
        count, value = carry
        return count + 1, f(value)

    return flow.while_loop(lambda carry: carry[0] < 2, step, (0, x))[1]


def apply_in_nested_scan(flow, f, x):
    @jax.jit
    def run_cond(x):
        return flow.cond(True, lambda x: apply_in_scan(flow, f, x), f, x)

    return run_cond(x)


# Each applies `f` to `x` twice.
APPLY_TWICE = {
    "scan": apply_in_scan,
    "fori_loop": apply_in_fori_loop,
    "while_loop": apply_in_while_loop,
    "nested": apply_in_nested_scan,
}
parametrize_operations = pytest.mark.parametrize("apply_twice", APPLY_TWICE.values(), ids=APPLY_TWICE)
parametrize_while_and_nested = pytest.mark.parametrize(
    "apply_twice", [APPLY_TWICE["while_loop"], APPLY_TWICE["nested"]], ids=["while", "nested"]
)
X = np.float32([1, 3])


@pytest.mark.parametrize(("name", "use_tracer"), [("while_loop", False), ("nested", False), ("scan", True)])
def test_sparsify(name, use_tracer):
    apply_twice = APPLY_TWICE[name]
    f = sparse.sparsify(lambda A, x: apply_twice(sf, lambda x: A @ x, x), use_tracer)
    assert f(sparse.BCOO((np.float32([2, 1]), np.int32([[0, 1], [1, 0]])), shape=(2, 2)), X).tolist() == [2, 6]


def test_jet():
    compute_series = lambda flow: jet.jet(lambda x: flow.associative_scan(lax.add, jnp.sin(x)), (X,), ([X, X],))
    assert_allclose(*(jax.tree.leaves(compute_series(flow)) for flow in (sf, lax)), rtol=1e-6)


class Metres(quax.ArrayValue):
    amount: jax.Array

    def aval(self):
        return jax.typeof(self.amount)

    def materialise(self):
        raise AssertionError("the unit was lost")

    @staticmethod
    def default(primitive, values, params):
        result = primitive.bind(*(getattr(x, "amount", x) for x in values), **params)
        return list(map(Metres, result)) if primitive.multiple_results else Metres(result)


@parametrize_operations
def test_quax(apply_twice):
    assert quax.quaxify(lambda x: apply_twice(sf, lambda x: x + x, x))(Metres(jnp.array(X))).amount.tolist() == [4, 12]


def test_quax_in_associative_scan():
    cumulative_sum = quax.quaxify(lambda x: sf.associative_scan(jnp.add, x))
    assert cumulative_sum(Metres(jnp.arange(5.0))).amount.tolist() == [0, 1, 3, 6, 10]


def get_primitive_tree(jaxpr):
    """Return the nested primitive names, as an exporter would traverse them."""
    return [(eqn.primitive.name, *map(get_primitive_tree, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns]


@parametrize_operations
def test_plain_mode_stages_only_lax_primitives(apply_twice):
    flatten_names = lambda tree: {tree} if isinstance(tree, str) else set().union(*map(flatten_names, tree))
    trace_with = lambda flow: jax.make_jaxpr(lambda x: apply_twice(flow, jnp.sin, x))(X)
    assert "region" in flatten_names(get_primitive_tree(trace_with(sf)))  # plain mode must not reuse this trace
    with sf.plain():
        jaxpr = trace_with(sf)
    assert flatten_names(get_primitive_tree(jaxpr)) <= flatten_names(get_primitive_tree(trace_with(lax))) | {
        "convert_element_type"
    }
    assert_allclose(jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, X)[0], np.sin(np.sin(X)), rtol=1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_key_reuse_checker(wrap):
    def draw_twice(key, reuse_key):
        drawn = sf.cond(True, jax.random.normal, lambda _: 0.0, key if reuse_key else jax.random.fold_in(key, 1))
        return drawn + jax.random.normal(key)

    with jax.debug_key_reuse(True):
        assert jnp.isfinite(wrap(lambda key: draw_twice(key, False))(jax.random.key(0)))
        with pytest.raises(jax.errors.KeyReuseError):
            wrap(lambda key: draw_twice(key, True))(jax.random.key(0))


def test_transfer_guard():
    x = jnp.ones(2)
    with jax.transfer_guard("disallow_explicit"):
        results = [
            sf.scan(lambda c, _: (c * 2.5, None), x, length=2)[0],
            sf.while_loop(lambda c: c[0] < 100, lambda c: c * 2.5, x, max_steps=2),
            sf.map(jax.jit(lambda c: (c * X)[0] * 6.25), x),
        ]
    assert [result[0] for result in results] == [6.25] * 3


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the loops of lax carry no tokens")
@pytest.mark.parametrize("name", ["scan", "fori_loop", "while_loop"])  # lax's `cond` takes none
def test_tokens(name):
    apply_twice = APPLY_TWICE[name]
    step = lambda c: (lax.after_all(c[0]), c[1] * 2)
    assert jax.jit(lambda x: apply_twice(sf, step, (lax.create_token(), x))[1])(X).tolist() == [4, 12]
    assert apply_twice(sf, step, (lax.create_token(), X))[1].tolist() == [4, 12]


@pytest.mark.parametrize("name", ["scan", "region", "div", "pow", "pad", "broadcast_in_dim", "remat2", "jit"])
def test_functions_and_primitives_named_like_those_of_jax(name):
    primitive = jax.extend.core.Primitive(name)
    primitive.def_abstract_eval(lambda x, _, **params: x)
    jax.interpreters.mlir.register_lowering(primitive, lambda ctx, x, _, **params: [x])
    function = lambda k, x: x * k
    function.__name__ = name
    body = lambda x: primitive.bind(jax.jit(function)(2.0, x), 0.0, flag=True)
    assert sf.cond(True, body, body, X).tolist() == [2, 6]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@parametrize_while_and_nested
def test_a_64_bit_scope_in_a_body(apply_twice, wrap):
    def step(x):
        with jax.enable_x64(True):
            precise = (x.astype(jnp.float64) + 1e-9) * (1 + 1e-9) + np.float64([1e-9, 2e-9])
            large = jnp.asarray(2**40 + 1, jnp.int64) + x.astype(jnp.int64) * 0
            return jnp.round((precise - x) * 1e9).astype(jnp.float32) + (large % 2).astype(jnp.float32)

    for _ in range(2):  # the second time from the cache
        assert wrap(lambda x: apply_twice(sf, step, x))(X).tolist() == [7, 11]


@parametrize_while_and_nested
def test_symbolic_shapes(apply_twice):
    f = jax.jit(lambda x: apply_twice(sf, lambda x: sf.map(jnp.square, x) / x.shape[0], x))
    artifact = jax.export.export(f)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), X.dtype))
    assert_allclose(artifact.call(X), X**4 / 8)


@parametrize_while_and_nested
def test_leak_checker(apply_twice):
    def compute_total(x):
        return apply_twice(sf, lambda c: sf.associative_scan(jnp.add, c * x), x).sum()

    with jax.checking_leaks():
        assert jax.jit(jax.grad(compute_total))(X).tolist() == [12, 28]  # of 2 a**3 + a**2 b + b**3
