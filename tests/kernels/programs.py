"""Programs written with the public API, and helpers that compare their results in kernels with lax's."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import stagedflow as sf
from stagedflow._compiler.cpu import loader
from stagedflow._compiler.cuda import ptx
from tests.kernels.helpers import assert_same


def decay(flow, rate, x):
    """A while loop that contains a branch, and whose trip count depends on `x`."""

    def step(state):
        steps, y = state
        return steps + 1, flow.cond(y > 3, lambda: y * rate, lambda: y * rate - 0.1 * jnp.sin(y))

    return flow.while_loop(lambda state: state[1] > 0.5, step, (0, x))


def decay_batch(rate, xs, flow=sf):
    return jax.vmap(lambda x: decay(flow, rate, x))(xs)


def count_kernels(lowered):
    text = lowered.as_text()
    return text.count(f"@{loader.TARGET}") + text.count(ptx.TARGET)


def run_with_kernels(f, *args, min_kernel_count=1):
    """Return `f(*args)`, and assert that it is lowered to at least `min_kernel_count` kernels."""
    lowered = jax.jit(f).lower(*args)
    assert count_kernels(lowered) >= min_kernel_count, sf.explain(f, *args)
    return lowered.compile()(*args)


def assert_matches_lax(program, *args, rtol=1e-5, min_kernel_count=1):
    """Assert that `program(sf, *args)` runs in kernels and matches `program(lax, *args)`."""
    expected = jax.jit(functools.partial(program, lax))(*args)
    assert_same(
        run_with_kernels(functools.partial(program, sf), *args, min_kernel_count=min_kernel_count), expected, rtol
    )
