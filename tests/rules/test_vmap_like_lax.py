"""Cases in which the batching rules must match lax's in results, and must not exceed it in cost."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import stagedflow as sf
from stagedflow._passes import log
from stagedflow.testing import TestCase
from tests.reports import get_applied_passes, get_temp_bytes

assert_close = TestCase().assertTreesClose


@pytest.fixture(autouse=True)
def without_kernels():
    """The strategies apply only where no kernel is selected, and these programs would all get one."""
    with sf.disable_passes("kernels"):
        yield


@jax.custom_batching.custom_vmap
def subtract_batch_mean(x):
    return x


subtract_batch_mean.def_vmap(lambda _, is_batched, x: (x - x.mean(0) / 2, is_batched[0]))


def scale_randomly(x):
    """Under `vmap`, the whole batch draws from the first element's key."""
    key = jax.random.fold_in(jax.random.key(0, impl="rbg"), lax.stop_gradient(100 * x).astype(np.uint32))
    return x * jax.random.uniform(key)


def call_in_branch(module, function, x):
    def apply_twice(x):
        return module.while_loop(lambda state: state[0] < 2, lambda state: (state[0] + 1, function(state[1])), (0, x))[
            1
        ]

    return module.cond(x > 1, apply_twice, jnp.cos, x)


def call_in_loop(module, function, x):
    def step(state):
        return state[0] + 1, jnp.sin(function(state[1]))

    return module.while_loop(lambda state: state[0] < x, step, (0, x))[1]


@pytest.mark.parametrize("program", [call_in_branch, call_in_loop])
@pytest.mark.parametrize("function", [subtract_batch_mean, scale_randomly])
def test_body_with_cross_element_dependence(program, function):
    def run_batch(module):
        return jax.jit(jax.vmap(partial(program, module, function)))(jnp.linspace(0, 2, 50_000) ** 2)

    np.testing.assert_allclose(run_batch(sf), run_batch(lax), atol=1e-5)


def test_backward_pass_rematerializes_the_same_random_numbers():
    def step(state):
        i, key, x = state
        return i + 1, jax.random.fold_in(key, 1), x * jax.random.uniform(key)

    def run_loop(x, step_count):
        return sf.while_loop(lambda state: state[0] < step_count, step, (0, jax.random.key(0, impl="rbg"), x))[2]

    for axis, step_count in [(0, jnp.array([1, 0, 4])), (None, 3)]:
        assert_close(*jax.jit(jax.vmap(jax.value_and_grad(run_loop), (0, axis)))(jnp.ones(3), step_count))


def test_custom_vmap_is_run_stepwise_to_find_a_nan():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        sf.scan(lambda carry, _: (jnp.log(subtract_batch_mean(carry)), None), 0.5, length=2)


def emit_io_callback(callback):
    io_callback(callback, None)


@pytest.mark.parametrize("emit_callback", [jax.debug.callback, emit_io_callback])
def test_uniform_result_of_cond_stays_unbatched(emit_callback):
    def run_effectful_branch(x):
        emit_callback(lambda: None)
        return 1, x

    def run_cond(predicate, x):
        return sf.cond(predicate, run_effectful_branch, lambda x: (2, -x), x)

    assert jax.jit(jax.vmap(run_cond, (None, 0), (None, 0)))(True, jnp.ones(3))[0] == 1


def test_counter_stays_unbatched_in_effectful_loop():
    @jax.jit
    def step(state):
        jax.debug.callback(lambda: None)
        return state[0] + 1, 2 * state[1]

    def run_loop(x):
        return sf.while_loop(lambda state: state[0] < 3, step, (0, x))

    assert jax.vmap(run_loop, 0, (None, 0))(jnp.ones(2))[0] == 3


def test_result_that_is_uniform_in_outer_vmap_stays_unbatched():
    def run_cond(weight, x):
        return sf.cond(x > 0, lambda: (2 * x, weight * x), lambda: (-x, weight))

    doubled, _ = jax.vmap(jax.vmap(run_cond, (None, 0)), (0, None), (None, 0))(jnp.ones(3), jnp.array([1.0, -3]))
    assert doubled.tolist() == [2, 3]


def compute_expensive(x):
    return jnp.sin(jnp.cos(jnp.sin(x)))


def run_expensive_cond(module, x):
    return module.cond(x[0] > 0, compute_expensive, jnp.sqrt, x)


def run_loop_in_cond(module, x):
    def run_loop():
        return module.fori_loop(0, 9, lambda _, carry: compute_expensive(carry), x)

    return module.cond(x[0] > 0, run_loop, lambda: x)


def run_expensive_while(module, x):
    return module.while_loop(lambda carry: carry[0] < 9, lambda carry: carry + compute_expensive(carry), x)


@pytest.mark.parametrize("program", [run_expensive_cond, run_loop_in_cond, run_expensive_while])
def test_memory_is_close_to_lax(program):
    def run_batch(module, xs):
        return jax.vmap(partial(program, module))(xs)

    def compute_jvp(module, xs):
        return jax.jvp(partial(run_batch, module), [xs], [xs])

    xs = jax.ShapeDtypeStruct((10_000_019, 2), np.float32)
    for function in run_batch, compute_jvp:
        assert get_temp_bytes(partial(function, sf), xs) <= 1.25 * get_temp_bytes(partial(function, lax), xs) + 16e6


def test_many_cheap_branches_are_fused():
    def run_switch(index, x):
        return sf.switch(index, [lambda x, k=k: jnp.sin(x * k) for k in range(12)], x)

    text = jax.jit(jax.vmap(run_switch)).lower(jnp.arange(4096), jnp.ones((4096, 8))).as_text()
    assert "stablehlo.case" not in text and "stablehlo.while" not in text


def test_conditional_write_does_not_copy_the_buffer():
    def fill_rows(step_count, x):
        def write_even_row(i, rows):
            return sf.cond(i % 2 == 0, lambda: rows.at[i].set(x), lambda: rows)

        return sf.fori_loop(0, step_count, write_even_row, jnp.zeros((7, 5)))

    args = jnp.array([3, 0, 7]), jnp.ones((3, 5))
    text = jax.jit(jax.vmap(fill_rows)).lower(*args).as_text()
    assert "stablehlo.case" not in text and "tensor<3x7x5xi1>" not in text
    assert jax.vmap(fill_rows)(*args).sum((1, 2)).tolist() == [10, 0, 20]


def run_experts(weights, xs):
    def run_element(x):
        return sf.switch(x.argmax() % 4, [lambda k=k: jnp.tanh(x @ weights[k]) for k in range(4)])

    return jax.vmap(run_element)(xs)


@jax.grad
def compute_experts_gradient(weights, xs):
    return run_experts(weights, xs).sum()


@pytest.mark.parametrize("function", [run_experts, compute_experts_gradient])
@pytest.mark.without_kernels
def test_elements_are_grouped_only_on_cpu(function):
    args = jnp.ones((4, 64, 64)), jnp.ones((1024, 64))
    assert "group_lanes" in get_applied_passes(function, *args)
    with log.record_entries() as entries:
        jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",))
    assert not any(entry.is_applied and entry.name == "group_lanes" for entry in entries)


@pytest.mark.parametrize(("width", "has_conditional"), [(256, False), (8192, True)])
def test_gpu_skips_only_branches_that_amortize_host_synchronization(width, has_conditional):
    def run_layer(weights, x):
        return sf.cond(x[0] > 0, lambda: x @ weights, lambda: x)

    args = jax.ShapeDtypeStruct((width, width), np.float32), jax.ShapeDtypeStruct((1024, width), np.float32)
    lowered = jax.jit(jax.vmap(run_layer, (None, 0))).trace(*args).lower(lowering_platforms=("cuda",))
    assert ("stablehlo.case" in lowered.as_text()) == has_conditional
