"""Loops with no `vmap` around them, whose batch is an axis of their arrays. The first argument is its size."""

import jax
import jax.numpy as jnp

from benchmarks.programs import draw_integers, draw_normal, make_sized_programs


def differentiate_mean_square(function, args):
    return jax.grad(lambda *args: jnp.mean(function(*args) ** 2), range(len(args))), args


def discounted_returns(batch_size, flow):
    def compute_returns(rewards, discounts):
        step = lambda total, inputs: (inputs[0] + inputs[1] * total,) * 2
        return flow.scan(step, jnp.zeros(batch_size), (rewards, discounts), reverse=True)[1]

    return compute_returns, (draw_normal(0, 128, batch_size), 0.9 + draw_normal(1, 128, batch_size, scale=0.01))


def state_space_layer(channel_count, flow):
    def compute_outputs(rates, inputs, step_sizes, input_gains, output_gains):
        def step(state, row):
            x, dt, input_gain, output_gain = row
            state = jnp.exp(dt[..., None] * rates) * state + (dt * x)[..., None] * input_gain[:, None]
            return state, jnp.einsum("bcn,bn->bc", state, output_gain)

        return flow.scan(step, jnp.zeros((4, channel_count, 16)), (inputs, step_sizes, input_gains, output_gains))[1]

    sequences = draw_normal(1, 128, 4, channel_count), abs(draw_normal(2, 128, 4, channel_count, scale=0.1))
    return compute_outputs, (
        -abs(draw_normal(0, channel_count, 16)),
        *sequences,
        draw_normal(3, 128, 4, 16),
        draw_normal(4, 128, 4, 16),
    )


def state_space_layer_gradient(channel_count, flow):
    return differentiate_mean_square(*state_space_layer(channel_count, flow))


def price_paths(path_count, flow):
    def compute_price(volatility):
        def step(prices, key):
            prices *= jnp.exp(volatility * jax.random.normal(key, (path_count,)) - volatility**2 / 2)
            return prices, prices.mean()

        return flow.scan(step, jnp.ones(path_count), jax.random.split(jax.random.key(0), 50))

    return compute_price, (jnp.float32(0.02),)


def gru(shape, flow):
    batch_size, width = shape

    def compute_states(weights, inputs):
        def step(state, row):
            (reset, update, candidate), (a, b, c) = jnp.split(state @ weights, 3, -1), jnp.split(row, 3, -1)
            gate = jax.nn.sigmoid(update + b)
            state = gate * state + (1 - gate) * jnp.tanh(c + jax.nn.sigmoid(reset + a) * candidate)
            return state, state

        return flow.scan(step, jnp.zeros(shape), inputs)[1]

    return compute_states, (
        draw_normal(0, width, 3 * width, scale=width**-0.5),
        draw_normal(1, 64, batch_size, 3 * width),
    )


def gru_gradient(shape, flow):
    return differentiate_mean_square(*gru(shape, flow))


def pendulum_rollout(batch_size, flow):
    def step_environment(state, torque):
        velocity = jnp.clip(state[1] + 0.05 * (15 * jnp.sin(state[0]) + 3 * torque), -8, 8)
        return jnp.stack([state[0] + 0.05 * velocity, velocity])

    def compute_rewards(hidden, output, states):
        def step(states, _):
            states = jax.vmap(step_environment)(states, jnp.tanh(states @ hidden) @ output)
            return states, jnp.cos(states[:, 0])

        return flow.scan(step, states, length=40)[1]

    return compute_rewards, (draw_normal(0, 2, 32), draw_normal(1, 32, scale=0.1), draw_normal(2, batch_size, 2))


def matrix_powers(shape, flow):
    """Nearly all of its time is in one large dot, which XLA optimizes well."""
    batch_size, width = shape
    iterate = lambda matrix, rows: flow.fori_loop(0, 20, lambda _, rows: rows @ matrix, rows)
    return iterate, (draw_normal(0, width, width, scale=width**-0.5), draw_normal(1, batch_size, width))


def batched_matrix_chain(shape, flow):
    batch_size, width = shape
    step = lambda product, factor: (jnp.einsum("bij,bkj->bik", product, factor), None)
    factors = draw_normal(1, 16, batch_size, width, width, scale=width**-0.5)
    return lambda *args: flow.scan(step, *args)[0], (draw_normal(0, batch_size, width, width), factors)


def row_diffusion(shape, flow):
    step = lambda _, u: u + 0.2 * (jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - 2 * u)
    return lambda u: flow.fori_loop(0, 30, step, u), (draw_normal(0, *shape),)


def column_diffusion(shape, flow):
    step = lambda _, u: u + 0.2 * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) - 2 * u)
    return lambda u: flow.fori_loop(0, 30, step, u), (draw_normal(0, *shape),)


def short_loop(size, flow):
    """Two steps cannot amortize a copy of the state."""
    return lambda x: flow.fori_loop(0, 2, lambda _, x: 0.5 * x + 1, x), (draw_normal(0, size // 3, 3),)


def replay_buffer(batch_size, flow):
    """Each step touches one row of a large carry."""

    def fill_buffer(buffer, indices):
        step = lambda buffer, i: (buffer.at[i].set(jnp.tanh(buffer[i - 1])), None)
        return flow.scan(step, buffer, indices)[0]

    return fill_buffer, (draw_normal(0, 500, batch_size), draw_integers(1, 500, 100))


def embedding_recurrence(batch_size, flow):
    def run(table, tokens):
        step = lambda state, token: (jnp.tanh(0.5 * state + table[token]), None)
        return flow.scan(step, jnp.zeros((batch_size, 64)), tokens)[0]

    return run, (draw_normal(0, 20_000, 64), draw_integers(1, 20_000, 100, batch_size))


def sorted_rows(shape, flow):
    step = lambda _, rows: jnp.sort(jnp.sin(3 * rows), -1)
    return lambda rows: flow.fori_loop(0, 3, step, rows), (draw_normal(0, *shape, scale=0.1),)


PROGRAMS = make_sized_programs(
    {
        discounted_returns: (4096, 50_021),
        state_space_layer: (64, 512),
        state_space_layer_gradient: (64, 512),
        price_paths: (1000, 100_003),
        gru: ((256, 16), (64, 64), (32, 256), (7, 128)),
        gru_gradient: ((256, 16), (64, 64), (32, 256)),
        pendulum_rollout: (256, 20_000),
        matrix_powers: ((4096, 8), (1024, 64), (256, 256), (64, 512)),
        batched_matrix_chain: ((2048, 4), (128, 16), (16, 64)),
        row_diffusion: ((512, 512), (4, 100_000), (50_000, 5)),
        column_diffusion: ((512, 512), (100_000, 4), (4096, 64)),
        short_loop: (3_000_000,),
        replay_buffer: (8192,),
        embedding_recurrence: (256,),
        sorted_rows: ((4096, 8), (64, 1024)),
    }
)
