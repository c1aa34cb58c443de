"""Loops and callbacks, including those in custom derivative rules, execute only where they would in Python."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import stagedflow as sf

FLAGS = [name for name in ("jax_custom_vjp3", "jax_custom_jvp3", "jax_remat3") if name in jax.config.values]


@contextlib.contextmanager
def use_high_level_primitives(is_enabled):
    """JAX has two representations of custom derivatives and checkpoints."""
    previous = {name: jax.config.values[name] for name in FLAGS}
    try:
        for name in FLAGS:
            jax.config.update(name, is_enabled)
        yield
    finally:
        for name, value in previous.items():
            jax.config.update(name, value)


def log_value(calls, x):
    """Return `x` through a pure callback that appends it to `calls`."""

    def append_value(value):
        calls.append(float(value))
        return value

    return jax.pure_callback(append_value, jax.typeof(x), x, vmap_method="sequential")


def create_vjp_square(backward):
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, cotangent: (backward(x, cotangent),))
    return square


def create_jvp_square(derivative):
    square = jax.custom_jvp(lambda x: x * x)
    square.defjvp(lambda primals, tangents: (primals[0] * primals[0], derivative(primals[0]) * tangents[0]))
    return square


def create_effectful_square(calls):
    """Return a function whose VJP rule appends its primal input to `calls` in a debug callback."""

    def backward(x, cotangent):
        jax.debug.callback(lambda value: calls.append(float(value)), x)
        return 2 * x * cotangent

    return create_vjp_square(backward)


def compute_guarded_gradient(function, xs, weights=1.0):
    """Return the gradient for `weights`, summed, and then for each of `xs`. Only positive `xs` call `function`."""

    def run_element(weights, x):
        return sf.cond(x > 0, lambda: function(x * jnp.mean(weights)), lambda: x)

    def compute_loss(weights, xs):
        return jax.vmap(run_element, (None, 0))(weights, xs).sum()

    gradients = jax.jit(jax.grad(compute_loss, (0, 1)))(weights, jnp.array(xs))
    jax.block_until_ready(gradients)
    jax.effects_barrier()
    return [pytest.approx(float(gradients[0].sum())), *map(pytest.approx, gradients[1].tolist())]


@pytest.mark.parametrize("is_high_level", [False, True])
@pytest.mark.parametrize("rule", ["vjp", "jvp", "vjp in remat"])
def test_callback_in_rule_receives_no_inactive_element(is_high_level, rule):
    calls = []
    with use_high_level_primitives(is_high_level):
        vjp_square = create_vjp_square(lambda x, cotangent: 2 * log_value(calls, x) * log_value(calls, cotangent))
        jvp_square = create_jvp_square(lambda x: 2 * log_value(calls, x))
        square = {"vjp": vjp_square, "jvp": jvp_square, "vjp in remat": jax.checkpoint(vjp_square)}[rule]
        assert compute_guarded_gradient(square, [3.0, -1.0]) == [18, 6, 1]
    assert calls and set(calls) <= {3, 1}


@pytest.mark.parametrize("is_high_level", [False, True])
def test_effect_in_rule_runs_only_for_active_elements(is_high_level):
    calls = []
    with use_high_level_primitives(is_high_level):
        assert compute_guarded_gradient(create_effectful_square(calls), [3.0, -1.0, 2.0]) == [26, 6, 1, 4]
    assert sorted(calls) == [2, 3]


@pytest.mark.parametrize("weights", [1.0, np.ones(32, np.float32)], ids=["small weights", "large weights"])
def test_rule_that_fails_on_zero_cotangent(weights):
    calls = []

    def count_doublings(x, cotangent):
        def should_continue(state):
            return (state[1] < 4) & (state[0] < 99)

        step_count, _ = lax.while_loop(should_continue, lambda state: (state[0] + 1, 2 * state[1]), (0.0, cotangent))
        return log_value(calls, step_count) * x * cotangent

    def divide_by_cotangent(x, cotangent):
        return 2 * x * cotangent * cotangent / abs(cotangent)

    for backward in count_doublings, divide_by_cotangent:
        assert compute_guarded_gradient(create_vjp_square(backward), [3.0, -1.0], weights) == [18, 6, 1]
    assert set(calls) == {2}


def test_effect_in_backward_pass_runs_only_for_executed_steps():
    calls = []
    square = create_effectful_square(calls)

    def square_repeatedly(x):
        return sf.while_loop(lambda value: value < 5, square, x)

    def compute_loss(xs):
        return jax.vmap(square_repeatedly)(xs).sum()

    for compute_gradient in jax.vmap(jax.grad(square_repeatedly)), jax.grad(compute_loss):
        calls.clear()
        assert compute_gradient(jnp.array([2.0, 3, 7])).tolist() == [32, 6, 1]
        jax.effects_barrier()
        assert sorted(calls) == [2, 3, 4]


@pytest.mark.parametrize("options", [{}, {"checkpoints": 2}])
def test_last_step_passes_actual_arguments_to_callback(options):
    calls = []
    square = create_vjp_square(lambda x, cotangent: 2 * log_value(calls, x) * cotangent)

    def compute_loss(weights, x):
        def step(carry, _):
            return square(weights @ carry)[None], carry

        return sf.scan(step, x, length=2, **options)[1].sum()

    assert jax.grad(compute_loss, 1)(jnp.ones(1), jnp.full(1, 2.0)) == 5
    assert calls and set(calls) <= {2, 4}


def leave_unwrapped(function):
    return function


def wrap_in_loop(function):
    def run_once(x):
        return sf.fori_loop(0, 1, lambda _, carry: function(carry), x)

    return run_once


def emit_io_callback(callback, x):
    io_callback(callback, None, x)


@pytest.mark.parametrize("wrap", [leave_unwrapped, jax.jit, wrap_in_loop])
@pytest.mark.parametrize("emit_callback", [jax.debug.callback, emit_io_callback])
def test_callback_with_constant_arguments_runs_in_each_step_under_grad(wrap, emit_callback):
    calls = []

    @wrap
    def log_constant(carry):
        emit_callback(calls.append, 7)
        return carry

    def step(carry, x):
        return jnp.sqrt(log_constant(carry) - x), carry

    def compute_loss(x):
        return sf.scan(step, x, jnp.array([0.0, 2]))[1].sum()

    assert jax.grad(compute_loss)(4.0) == 1.25  # the last carry is singular, and unused
    jax.effects_barrier()
    assert calls == [7, 7]


@pytest.mark.parametrize("is_nested", [False, True])
def test_zero_trip_loop_runs_no_pure_callback(is_nested):
    calls = []

    @jax.jit
    def accumulate(limit, x):
        def step(total):
            return total + log_value(calls, x)

        def run_inner_loop(total):
            return sf.while_loop(lambda total: total < limit, step, total)

        return sf.while_loop(lambda total: total < limit, run_inner_loop if is_nested else step, 0.0)

    assert accumulate(0.0, 2.0) == 0 and not calls
    assert accumulate(5.0, 2.0) == 6 and calls


def test_linearize_repeats_no_io_callback():
    calls = []

    def read_on_host():
        calls.append(1)
        return np.float32(2)

    def read_value():
        return io_callback(read_on_host, jax.typeof(np.float32(0)))

    def add_read_value(state):
        count, x, total = state
        return count + 1, 2 * x, total + read_value()

    def scale_by_read_value(state):
        count, x, total = state
        return count + 1, x * read_value(), total

    def linearize_loop(step):
        def run_loop(x):
            return sf.while_loop(lambda state: state[0] < 3, step, (0, x, 0.0))[1:]

        return jax.linearize(run_loop, 1.0)

    primals, apply_linear = linearize_loop(add_read_value)
    assert (primals, apply_linear(1.0), len(calls)) == ((8, 6), (8, 0), 3)
    with pytest.raises(NotImplementedError, match="io_callback"):
        linearize_loop(scale_by_read_value)


@pytest.mark.devices
def test_guarded_rule_under_explicit_sharding():
    def backward(x, cotangent):
        return lax.while_loop(lambda count: count < 2 * x, lambda count: count + 1, 0 * x) * cotangent

    square = create_vjp_square(backward)

    def run_element(weight, x):
        return sf.cond(x > 0, lambda: square(x * weight), lambda: x)

    def compute_loss(weight, xs):
        return jax.vmap(run_element, (None, 0))(weight, xs).sum()

    with jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
        xs = jax.device_put(jnp.array([3.0, -1.0]), jax.P("d"))
        assert jax.jit(jax.grad(compute_loss))(1.0, xs) == 18
