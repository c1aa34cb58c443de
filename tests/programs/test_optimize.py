"""`optimize` gives the lax control flow in a function our rules and passes."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import stagedflow as sf
from benchmarks.programs import inference_libraries, learning_libraries, solver_libraries
from stagedflow.testing import TestCase
from tests.reports import get_applied_passes, get_temp_bytes

assert_close = TestCase().assertTreesClose


def compute_power(x):
    return lax.while_loop(lambda v: v < 7, lambda v: v * x, 1.0)


def power_in_cond(x):
    return lax.cond(x > 0, compute_power, lambda x: x, x)


def power_in_scan(x):
    return lax.map(compute_power, x[None])[0]


def power_in_stagedflow_loop(x):
    return sf.fori_loop(0, 1, lambda _, x: compute_power(x), x)


DEPTHS = {
    "top": compute_power,
    "jit": jax.jit(compute_power),
    "checkpoint": jax.checkpoint(compute_power),
    "cond": power_in_cond,
    "scan": power_in_scan,
    "stagedflow": power_in_stagedflow_loop,
}


@pytest.mark.parametrize("depth", DEPTHS)
def test_a_lax_while_loop_gets_a_gradient_at_any_depth(depth):
    gradient = jax.vmap(jax.grad(sf.optimize(DEPTHS[depth])))
    assert_close(jax.jit(gradient)(jnp.array([2.0, 3.0])), jnp.array([12.0, 6.0]))


def test_lax_control_flow_gets_the_passes_and_the_vmap_rule():
    def compute_loss(W):
        return lax.fori_loop(0, 1000, lambda _, h: jnp.tanh(jnp.exp(W) @ h), jnp.ones(128)).sum()

    @sf.optimize
    def apply_layer(W, x):
        return lax.cond(x[0] > 0, lambda: W @ x, lambda: x)

    assert get_temp_bytes(jax.grad(sf.optimize(compute_loss)), jnp.ones((128, 128))) < 4e6
    assert get_temp_bytes(jax.vmap(apply_layer, (None, 0)), jnp.ones((256, 256)), jnp.ones((128, 256))) < 2e6


def test_loops_in_a_custom_gradient_are_optimized():
    def run_backward(x, cotangent):
        return (lax.fori_loop(0, 3, lambda _, cotangent: cotangent * jnp.exp(x), cotangent),)

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), run_backward)
    assert "hoist_invariants" in get_applied_passes(jax.grad(sf.optimize(identity)), 1.0)


def test_eager_call_compiles_once_and_keeps_the_order_of_dicts():
    assert list(sf.optimize(lambda: {"b": None, "a": None})()) == ["b", "a"]

    @sf.optimize
    def f(x, *, steps, name):
        return {name: lax.fori_loop(0, steps, lambda _, x: x + 1, x)}

    x = jnp.zeros(())
    with TestCase().assertCompiles(1):
        results = [f(x, steps=3, name="total") for _ in range(2)]
    assert results == [{"total": 3}] * 2


def test_python_numbers_stay_concrete():
    def f(x, n):
        return lax.scan(lambda c, _: (c + 1, c), x, length=n)[1] if n > 0 else x

    assert jax.jit(sf.optimize(f), static_argnums=1)(0, 3).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("client", "size"),
    [
        (learning_libraries.flax_gru, 8),
        (inference_libraries.numpyro_state_space, 8),
        (solver_libraries.diffrax_solve, 1.0),
        (solver_libraries.optax_lbfgs, 3),
    ],
)
def test_clients(client, size):
    (baseline, args), (optimized, _) = client(lax, size), client(sf, size)
    assert_close(jax.jit(optimized)(*args), jax.jit(baseline)(*args), rtol=1e-3)


def run_decay(x, rate):
    return jax.lax.fori_loop(0, 2, lambda _, x: jax.nn.relu(x) - rate / 2 * x, x)


def test_a_float_that_changes_is_not_traced_again():
    f, x = sf.optimize(run_decay), jnp.ones(2)
    f(x, rate=0.1), f(x, rate=0.2)
    with sf.testing.TestCase().assertTraces(0):
        results = [f(x, rate=rate)[0] for rate in (0.3, 0.1, 1.0)]
    assert results == pytest.approx([0.85**2, 0.95**2, 0.25])


@pytest.mark.parametrize(
    "f",
    [
        lambda x, k: x if k > 0.6 else -x,
        lambda x, k: x * (2 if isinstance(k, float) else 3),
        lambda x, k: x * (1 - (1 - k * 1e-9)) * 1e9,
        lambda x, k: x * len(str(k)),
        lambda x, k: jax.pure_callback(lambda x: x * k, x, x),
    ],
)
def test_float_stays_a_python_number_when_tracing_needs_its_value(f):
    optimized, x = sf.optimize(f), jnp.ones(())
    for k in (0.5, 0.75, 0.125, 1.0):
        assert optimized(x, k) == pytest.approx(f(x, k))
