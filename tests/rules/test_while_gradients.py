"""Gradients through loops of any length equal those of a Python loop."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagedflow as sf
from stagedflow.testing import TestCase
from tests import references
from tests.reports import get_temp_bytes

assert_close = TestCase().assertTreesClose


@jax.custom_vjp
def double_gradient(x):
    return x


double_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


def run_random_walk(loop, w, x, steps, **options):
    def step(state):
        key, subkey = jax.random.split(state["key"])
        y = jnp.sin(w * state["x"]) / 4 + 0.9 * state["x"] + jax.random.normal(subkey, (2,)) / 4
        return {"i": state["i"] + 1, "key": key, "x": y}

    return loop(lambda s: s["i"] < steps, step, {"i": 0, "key": jax.random.key(0), "x": x}, **options)["x"].sum()


@pytest.mark.parametrize("options", [{}, {"max_steps": 70}, {"checkpoints": 1}, {"checkpoints": 4}, {"unroll": 3}])
def test_any_number_of_steps(options):
    def run_masked_loop(cond, body, start):
        def masked_step(_, state):
            return jax.lax.cond(cond(state), body, lambda state: state, state)

        return jax.lax.fori_loop(0, 70, masked_step, start)

    def compile_gradient(loop, **options):
        return jax.jit(jax.value_and_grad(functools.partial(run_random_walk, loop, **options), (0, 1)))

    actual, expected = compile_gradient(sf.while_loop, **options), compile_gradient(run_masked_loop)
    x = jnp.array([0.3, -1.0])
    for steps in (0, 1, 2, 3, 4, 5, 14, 15, 16, 35, 36, 70):
        assert_close(actual(0.8, x, steps), expected(0.8, x, steps))


def test_nested_loops_and_a_custom_gradient():
    def run_nested_loops(flow, w):
        def inner_step(y):
            return double_gradient(y) * w + 0.1

        def outer_step(state):
            i, x = state
            return i + 1, flow.while_loop(lambda y: y < 3, inner_step, x / 5)

        return flow.while_loop(lambda state: state[0] < 3, outer_step, (0, w))[1]

    compute_gradient = jax.grad(run_nested_loops, 1)
    assert_close(compute_gradient(sf, 1.7), compute_gradient(references, 1.7))


@jax.custom_vjp
def multiply(x, y):
    return x * y


def multiply_forward(x, y):
    """The residual tree depends on which inputs are perturbed, but its leaf count does not always."""
    factors = {0: y.value} if x.perturbed else {}
    return x.value * y.value, factors | ({1: x.value} if y.perturbed else {})


def multiply_backward(factors, cotangent):
    is_zero = isinstance(cotangent, jax.custom_derivatives.SymbolicZero)
    return tuple(cotangent * factors[i] if i in factors and not is_zero else None for i in range(2))


multiply.defvjp(multiply_forward, multiply_backward, symbolic_zeros=True)


@pytest.mark.parametrize(("is_compiled_separately", "is_batched"), [(True, False), (False, True)])
def test_custom_vjp_residuals_may_depend_on_the_perturbed_inputs(is_compiled_separately, is_batched):
    """All gradients share one staged `custom_vjp` equation, and every forward pass precedes every backward pass."""
    shared_multiply = jax.jit(jax.vmap(multiply) if is_batched else multiply)

    def compute_loss(flow, multiply, x, y):
        def step(state):
            i, left, right, _ = state
            return i + 1, jnp.sin(left), jnp.cos(right), multiply(left, right)

        return flow.while_loop(lambda state: state[0] < 3, step, (0, x, y, x))[3].sum() + multiply(x, y).sum()

    def compute_gradients(flow, multiply, x, y):
        loss = functools.partial(compute_loss, flow, multiply)
        vjps = (
            jax.vjp(functools.partial(loss, y=y), x),
            jax.vjp(functools.partial(loss, x), y),
            jax.vjp(loss, x, y),
        )
        return [pull_back(jnp.ones_like(value)) for value, pull_back in vjps]

    x, y = jnp.array([0.3, 0.7]), jnp.array([1.1, -0.4])
    compute_actual = functools.partial(compute_gradients, sf, shared_multiply)
    actual = (compute_actual if is_compiled_separately else jax.jit(compute_actual))(x, y)
    assert_close(actual, compute_gradients(references, jnp.multiply, x, y))


def test_all_differentiation_modes():
    def cube(x):
        return sf.while_loop(lambda v: v < 7, lambda v: v * x, 1.0)

    derivatives = jax.grad(cube), jax.jacfwd(cube), jax.hessian(cube), jax.grad(jax.checkpoint(cube))
    assert [f(2.0) for f in derivatives] == [12] * 4
    xs = jnp.array([2.0, 3.0, 8.0])
    expected = jnp.array([12.0, 6, 1])
    assert_close(jax.vmap(jax.grad(cube))(xs), expected)
    assert_close(jax.grad(lambda xs: jax.vmap(cube)(xs).sum())(xs), expected)


def count_call(calls, x):
    calls.append(1)
    return x


def create_counting_step(calls):
    """Return a step that counts its evaluations, and has no effect that the gradient would strip."""
    count = functools.partial(count_call, calls)

    @jax.custom_vjp
    def step(x):
        return jax.pure_callback(count, x, x)

    step.defvjp(lambda x: (step(x), x), lambda x, g: (g * jnp.cos(x),))
    return step


def compute_min_step_count(length, slot_count):
    """The bound of Griewank and Walther."""
    repeats = next(t for t in range(length) if math.comb(slot_count + t, slot_count) >= length)
    return repeats * length - math.comb(slot_count + repeats, slot_count + 1)


@pytest.mark.parametrize(("length", "slot_count"), [(10, 3), (30, 2), (100, 5), (200, 20), (8, 8)])
def test_recomputation_is_close_to_optimal(length, slot_count):
    calls = []
    step = create_counting_step(calls)

    def run_scan(x):
        return sf.scan(lambda carry, _: (step(carry), None), x, length=length, checkpoints=slot_count)[0]

    jax.jit(jax.grad(run_scan))(1.0).block_until_ready()
    # Unlike that of the bound, the forward pass also runs the last segment.
    assert length <= len(calls) <= 1.05 * compute_min_step_count(length, slot_count) + length / slot_count + 2


def test_zero_trip_batch_element_does_not_repeat_the_long_first_step_of_its_source():
    calls = []

    def inner_step(j):
        return jax.pure_callback(functools.partial(count_call, calls), j, j, vmap_method="expand_dims") + 1

    def outer_step(i, y):
        return jnp.sin(y + sf.while_loop(lambda j: j < 30 * (i == 0), inner_step, 0))

    def run_loops(x, trip_count):
        return sf.fori_loop(0, trip_count, outer_step, x)

    jax.jit(jax.vmap(jax.grad(run_loops)))(jnp.ones(2), jnp.array([0, 40])).block_until_ready()
    assert 30 <= len(calls) <= 5 * 30


def test_checkpoints_bound_memory():
    def compute_loss(x):
        return sf.fori_loop(0, 10_000, lambda _, c: jnp.sin(c), x, checkpoints=50).sum()

    with sf.disable_passes("kernels"):
        assert get_temp_bytes(jax.grad(compute_loss), jnp.ones(10_000)) < 60 * 40_000
    # A kernel may not overwrite its operands, so the backward kernel uses a copy of the checkpoints.
    assert get_temp_bytes(jax.grad(compute_loss), jnp.ones(10_000)) < 110 * 40_000


def test_memory_is_constant_for_a_million_steps():
    def compute_loss(x, n):
        return sf.fori_loop(0, n, lambda _, c: c + 1e-6 * jnp.sin(c), x)

    assert get_temp_bytes(jax.grad(compute_loss), 1.0, 10**6) < 2e6
    assert_close(jax.jit(jax.grad(compute_loss))(1.0, 10**6), jax.jit(jax.jacfwd(compute_loss))(1.0, 10**6), rtol=2e-2)


def test_scan_with_checkpoints_has_the_gradient_of_its_ys():
    xs = jnp.linspace(0, 1, 23)

    def compute_loss(w, xs, **options):
        def step(carry, x):
            return jnp.sin(carry * w + x), carry * x

        return sf.scan(step, 0.5, xs, reverse=True, **options)[1] @ xs

    assert_close(jax.grad(compute_loss, (0, 1))(0.9, xs, checkpoints=3), jax.grad(compute_loss, (0, 1))(0.9, xs))


def test_effects_are_not_repeated():
    logged_values = []

    def step(v):
        jax.debug.callback(logged_values.append, v)
        return jnp.sin(v) + v + 1.5

    def run_loop(x):
        return sf.while_loop(lambda v: v < 20, step, x, checkpoints=2)

    jax.grad(run_loop)(1.0)
    jax.effects_barrier()
    assert logged_values == sorted(set(map(float, logged_values))) and len(logged_values) > 10


def test_a_ref_has_a_gradient():
    def f(x):
        ref = jax.new_ref(x)
        sf.while_loop(lambda _: ref[...] < 10, lambda _: jax.ref.set(ref, ..., ref[...] * x), None)
        return ref[...]

    assert jax.grad(f)(2.0) == jax.grad(jax.checkpoint(f))(2.0) == jax.jvp(f, [2.0], [1.0])[1] == 32


def loop_n_times(w, n):
    return sf.fori_loop(0, n, lambda _, x: jnp.sin(x * w), w)


def branch_on_n(w, n):
    return sf.cond(n > 1, lambda: jnp.sin(w) * n, lambda: w)


@pytest.mark.parametrize("f", [loop_n_times, branch_on_n])
@pytest.mark.devices
def test_divergent_devices_do_not_deadlock(f):
    mesh, counts = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,)), np.array([0, 5, 1, 2])
    sharded = jax.shard_map(
        lambda w, n: f(w, n[0])[None], mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d")
    )
    expected = jax.grad(lambda w: sum(f(w, int(n)) for n in counts))(1.2)
    assert_close(jax.jit(jax.grad(lambda w: sharded(w, counts).sum()))(1.2), expected, check_dtypes=False)


@pytest.mark.parametrize("options", [{}, {"checkpoints": 2}])
def test_unused_singular_last_update_has_a_finite_gradient(options):
    def step(carry, x):
        return jnp.sqrt(carry - x), carry

    def sum_outputs(initial):
        return sf.scan(step, initial, jnp.array([0.0, 2.0]), **options)[1].sum()

    assert jax.grad(sum_outputs)(4.0) == 1.25


@pytest.mark.parametrize("prepare", [lambda w: w, jnp.sqrt])
def test_an_invariant_in_a_branch_is_saved_once(prepare):
    def compute_loss(flow, w, is_safe):
        def step(h, t):
            return flow.cond(is_safe & (t % 2 == 0), lambda: jnp.tanh(prepare(w) @ h), lambda: h), None

        return flow.scan(step, jnp.ones(64) / 64, jnp.arange(200))[0].sum()

    compute_gradient, w = jax.jit(jax.grad(functools.partial(compute_loss, sf))), jnp.full((64, 64), 1 / 32)
    assert get_temp_bytes(compute_gradient, w, True) < 20 * w.nbytes
    assert_close(compute_gradient(w, True), jax.grad(compute_loss, 1)(jax.lax, w, True))
    assert not compute_gradient(-w, False).any()
