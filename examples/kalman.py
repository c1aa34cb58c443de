"""Fit the dynamics of a Kalman filter by gradient descent, on `jax.lax` and on stagedflow."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

import stagedflow

OBSERVATION_MATRIX = np.eye(2, 4, dtype=np.float32)


def simulate(step_count):
    """Return noisy position measurements of a damped spring."""
    dynamics = np.block([[np.eye(2), 0.3 * np.eye(2)], [-0.3 * np.eye(2), 0.8 * np.eye(2)]])
    rng, state, positions = np.random.default_rng(0), np.zeros(4), []
    for _ in range(step_count):
        state = dynamics @ state + rng.normal(0, 0.1**0.5, 4)
        positions.append(OBSERVATION_MATRIX @ state + rng.normal(size=2))
    return jnp.array(positions, jnp.float32)


def fit(lax, positions, update_count=100):
    """Return the first loss, the last loss and the seconds per update. `lax` is `jax.lax` or `stagedflow`."""

    def compute_loss(F):
        def step(state, y):
            mean, P = F @ state[0], F @ state[1] @ F.T + 0.1 * jnp.eye(4)
            L = jnp.linalg.cholesky(OBSERVATION_MATRIX @ P @ OBSERVATION_MATRIX.T + jnp.eye(2))
            gain = solve_triangular(L, OBSERVATION_MATRIX @ P, lower=True)
            error = solve_triangular(L, y - OBSERVATION_MATRIX @ mean, lower=True)
            return (mean + gain.T @ error, P - gain.T @ gain), error @ error / 2 + jnp.log(jnp.diag(L)).sum()

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), positions)[1].mean()

    @jax.jit
    def update(F):
        value, gradient = jax.value_and_grad(compute_loss)(F)
        return F - 0.02 * gradient, value

    F, first_loss = jax.block_until_ready(update(jnp.eye(4) / 2 + jnp.eye(4, k=2) / 4))
    start = time.perf_counter()
    for _ in range(update_count):
        F, last_loss = update(F)
    return float(first_loss), float(last_loss), (time.perf_counter() - start) / update_count


def main(step_count=2000):
    positions, seconds = simulate(step_count), []
    for lax in (jax.lax, stagedflow):
        first_loss, last_loss, update_seconds = fit(lax, positions)
        seconds.append(update_seconds)
        print(f"{lax.__name__:10}  loss {first_loss:.4f} -> {last_loss:.4f}  {update_seconds * 1e3:.2f} ms per update")
    print(f"stagedflow is {seconds[0] / seconds[1]:.0f}x as fast")


if __name__ == "__main__":
    main()
