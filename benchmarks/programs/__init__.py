"""Programs to time. Each takes `flow`, which is `jax.lax` or `stagedflow`, and returns a function and its arguments."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

BATCH_SIZES = (8, 1000, 100_000)


def draw_normal(seed, *shape, scale=1.0):
    return jnp.asarray(np.random.default_rng(seed).normal(0, scale, shape), jnp.float32)


def draw_integers(seed, high, *shape, p=None):
    return jnp.asarray(np.random.default_rng(seed).choice(high, shape, p=p), jnp.int32)


def draw_uniform(seed, *shape, low=0.0, high=1.0):
    """Draw in JAX's default float dtype, which is float64 if x64 is enabled."""
    return jnp.asarray(np.random.default_rng(seed).uniform(low, high, shape))


def make_keys(count):
    return jax.random.split(jax.random.key(0), count)


def optimize_unless_lax(flow, f):
    """Optimize `f`, which calls `jax.lax` directly, unless `flow` is `jax.lax`."""
    return f if flow is jax.lax else flow.optimize(f)


def index_by_name(*programs):
    return {f.__name__.replace("_", " "): f for f in programs}


def make_gradient_program(program):
    def build_gradient(flow):
        f, args = program(flow)
        return jax.grad(f), args

    return build_gradient


def make_gradient_programs(*programs):
    return {f"{name} gradient": make_gradient_program(f) for name, f in index_by_name(*programs).items()}


def make_sized_programs(sizes):
    """`sizes` maps each program to the values of its first argument."""
    return {f"{name} {size}": partial(f, size) for name, f in index_by_name(*sizes).items() for size in sizes[f]}
