"""Branches and while loops under `vmap`, whose batch elements diverge."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.programs import draw_integers, draw_normal, make_sized_programs


def experts(batch_size, flow, probabilities=None):
    def route(weights, choices, xs):
        layers = [lambda x, W=W: jnp.tanh(jnp.tanh(x @ W) @ W) for W in weights]
        return jax.vmap(lambda i, x: flow.switch(i, layers, x))(choices, xs)

    weights = [draw_normal(seed, 64, 64, scale=1 / 8) for seed in range(8)]
    return route, (weights, draw_integers(0, 8, batch_size, p=probabilities), draw_normal(9, batch_size, 64))


def skewed_experts(batch_size, flow):
    return experts(batch_size, flow, probabilities=[0.93] + [0.01] * 7)


def experts_gradient(batch_size, flow):
    route, args = experts(batch_size, flow)
    return jax.grad(lambda *args: jnp.sum(route(*args) ** 2)), args


def reset(batch_size, flow, reset_probability=0.01):
    reset_state = lambda state: flow.fori_loop(0, 50, lambda _, s: jnp.sin(s) + 0.1, state)
    step = lambda done, state: flow.cond(done, reset_state, lambda s: 0.99 * s, state)
    return jax.vmap(step), (
        draw_integers(0, 2, batch_size, p=[1 - reset_probability, reset_probability]) == 1,
        draw_normal(1, batch_size, 32),
    )


def frequent_reset(batch_size, flow):
    return reset(batch_size, flow, reset_probability=0.9)


def huber(batch_size, flow):
    return jax.vmap(lambda x: flow.cond(abs(x) < 1, lambda: x * x / 2, lambda: abs(x) - 0.5)), (
        draw_normal(0, batch_size),
    )


def relaxation(batch_size, flow, sigma=1.0):
    def relax(W, steps, x):
        return flow.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, jnp.tanh(s[1] @ W + x)), (0, x))[1]

    steps = jnp.asarray(np.random.default_rng(0).lognormal(2.5, sigma, batch_size).clip(1, 1000), jnp.int32)
    return jax.vmap(relax, (None, 0, 0)), (draw_normal(1, 32, 32, scale=0.15), steps, draw_normal(2, batch_size, 32))


def even_relaxation(batch_size, flow):
    return relaxation(batch_size, flow, sigma=0.0)


def spectral_relaxation(batch_size, flow):
    """Kernels do not support its FFTs."""

    def relax(steps, x):
        smooth = lambda s: jnp.tanh(jnp.fft.irfft(jnp.fft.rfft(s) / jnp.arange(1, 130)) + x)
        return flow.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, smooth(s[1])), (0, x))[1]

    steps = jnp.asarray(np.random.default_rng(0).lognormal(2, 1, batch_size).clip(1, 1000), jnp.int32)
    return jax.vmap(relax), (steps, draw_normal(2, batch_size, 256))


def rejection(batch_size, flow):
    def sample(key):
        def draw(state):
            key, sample_key = jax.random.split(state[0])
            return key, jax.random.uniform(sample_key, (4,), minval=-1)

        return flow.while_loop(lambda state: state[1] @ state[1] > 1, draw, (key, jnp.ones(4)))[1]

    return jax.vmap(sample), (jax.random.split(jax.random.key(0), batch_size),)


def adaptive_ode(batch_size, flow):
    def solve(rate):
        vector_field = lambda y: jnp.stack([rate * y[1], -rate * jnp.sin(y[0]) - y[1]])

        def try_step(state):
            t, y, h = state
            h = jnp.minimum(h, 1 - t)
            correction = h / 2 * (vector_field(y + h * vector_field(y)) - vector_field(y))
            error = abs(correction).max() / 1e-3
            t, y = flow.cond(error <= 1, lambda: (t + h, y + h * vector_field(y) + correction), lambda: (t, y))
            return t, y, h * jnp.clip(0.9 / jnp.sqrt(error), 0.2, 5)

        return flow.while_loop(lambda state: state[0] < 1, try_step, (0.0, jnp.array([1.0, 0]), 0.01))[1]

    return jax.vmap(solve), (jnp.exp(draw_normal(0, batch_size)),)


def environments(batch_size, flow):
    """A hundred steps of a game. An episode that ends draws a new level."""

    def play(key):
        def generate_level(key):
            smooth = lambda _, level: jnp.tanh(level + jnp.roll(level, 1) - jnp.roll(level, 7))
            return flow.fori_loop(0, 8, smooth, jax.random.normal(key, (64,))), jax.random.randint(key, (), 20, 60)

        def step(state, t):
            level, remaining_steps = flow.cond(
                state[1] == 0, lambda: generate_level(jax.random.fold_in(key, t)), lambda: state
            )
            return (level, remaining_steps - 1), level[remaining_steps]

        return flow.scan(step, (jnp.zeros(64), 0), jnp.arange(100))[1].sum()

    return jax.vmap(play), (jax.random.split(jax.random.key(0), batch_size),)


def buffer_fill(batch_size, flow):
    def fill_buffer(count, x):
        return flow.fori_loop(0, count, lambda i, s: (jnp.sin(s[0]), s[1].at[i].set(s[0])), (x, jnp.zeros(4000)))[1]

    return jax.vmap(fill_buffer), (2000 + draw_integers(0, 2000, batch_size), draw_normal(1, batch_size))


SIZES = {
    experts: (8, 128, 2048),
    skewed_experts: (2048,),
    experts_gradient: (8, 1024),
    reset: (8, 4096, 100_000),
    frequent_reset: (4096,),
    huber: (500_000,),
    relaxation: (8, 256, 2048, 100_000),
    even_relaxation: (8, 2048, 100_000),
    spectral_relaxation: (1024,),
    rejection: (8, 1000, 100_000),
    adaptive_ode: (8, 1000, 100_000),
    environments: (8, 2048),
    buffer_fill: (2, 64),
}
PROGRAMS = make_sized_programs(SIZES)
