"""Loops that draw random numbers in each step."""

import jax
import jax.numpy as jnp

from benchmarks.programs import draw_normal, index_by_name, make_sized_programs


def metropolis(flow):
    """One random-walk chain."""

    def step(x, key):
        keys = jax.random.split(key)
        proposal = x + jax.random.normal(keys[0], x.shape) / 2
        x = jnp.where(2 * jnp.log(jax.random.uniform(keys[1])) < x @ x - proposal @ proposal, proposal, x)
        return x, x

    return (lambda key: flow.scan(step, jnp.zeros(4), jax.random.split(key, 5000))[1]), (jax.random.key(0),)


def heston(path_count, flow):
    """The price of an Asian option, by Monte Carlo."""

    def compute_price(key):
        def step(_, state):
            key, spot, variance, total = state
            key, sample_key = jax.random.split(key)
            z = jax.random.normal(sample_key, (2, path_count)) * jnp.sqrt(jnp.maximum(variance, 0) / 1000)
            spot *= jnp.exp(z[0] - variance / 2000)
            return key, spot, variance + (0.04 - variance) / 500 + 0.2 * z[1] - 0.1 * z[0], total + spot

        total = flow.fori_loop(
            0, 1000, step, (key, jnp.ones(path_count), jnp.full(path_count, 0.04), jnp.zeros(path_count))
        )[3]
        return jnp.maximum(total / 1000 - 1, 0).mean()

    return compute_price, (jax.random.key(0),)


def ising(side, flow):
    """Single spin flips on a lattice."""

    def simulate(key):
        def update_spin(t, spins):
            site_key, accept_key = jax.random.split(jax.random.fold_in(key, t))
            i, j = jax.random.randint(site_key, (2,), 0, side)
            field = spins[i - 1, j] + spins[(i + 1) % side, j] + spins[i, j - 1] + spins[i, (j + 1) % side]
            return spins.at[i, j].set(jnp.where(jax.random.uniform(accept_key) < jax.nn.sigmoid(0.8 * field), 1, -1))

        return flow.fori_loop(0, 10_000, update_spin, jnp.ones((side, side), int))

    return simulate, (jax.random.key(0),)


def bandit(arm_count, flow):
    """A contextual bandit that picks the arm with the highest upper bound."""

    def compute_mean_reward(true_weights, contexts):
        def step(state, x):
            precision, moment = state
            solved_context = jnp.linalg.solve(precision, jnp.broadcast_to(x[:, None], (arm_count, 3, 1)))[..., 0]
            arm = jnp.argmax(
                jnp.sum(solved_context * moment, 1) + jnp.sqrt(solved_context @ x) + true_weights[:, 0] / 99
            )
            reward = true_weights[arm] @ x
            return (precision.at[arm].add(jnp.outer(x, x)), moment.at[arm].add(reward * x)), reward

        return flow.scan(step, (jnp.tile(jnp.eye(3), (arm_count, 1, 1)), jnp.zeros((arm_count, 3))), contexts)[1].mean()

    return compute_mean_reward, (draw_normal(0, arm_count, 3), draw_normal(1, 1000, 3))


SIZES = {
    heston: (4, 1024),
    ising: (8, 256),
    bandit: (4, 200),
}
PROGRAMS = index_by_name(metropolis) | make_sized_programs(SIZES)
