"""Filters and models that read a sequence."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from benchmarks.programs import draw_normal, index_by_name, make_gradient_programs, make_sized_programs


def kalman(flow):
    """The evidence of a Kalman filter."""

    def compute_evidence(F, H, observations):
        def step(state, y):
            mean, P = F @ state[0], F @ state[1] @ F.T + 0.1 * jnp.eye(4)
            L = jnp.linalg.cholesky(H @ P @ H.T + jnp.eye(2))
            gain, error = (solve_triangular(L, b, lower=True) for b in (H @ P, y - H @ mean))
            return (mean + gain.T @ error, P - gain.T @ gain), -error @ error / 2 - jnp.log(jnp.diag(L)).sum()

        return flow.scan(step, (jnp.zeros(4), jnp.eye(4)), observations)[1].sum()

    return compute_evidence, (draw_normal(0, 4, 4, scale=0.4), draw_normal(1, 2, 4), draw_normal(2, 2000, 2))


def hmm(flow):
    """The evidence of a hidden Markov model."""

    def compute_evidence(logits, emissions):
        step = lambda alpha, e: (jax.nn.logsumexp(alpha[:, None] + jax.nn.log_softmax(logits), 0) + e, None)
        return jax.nn.logsumexp(flow.scan(step, jnp.zeros(64), emissions)[0])

    return compute_evidence, (draw_normal(0, 64, 64), draw_normal(1, 2000, 64, scale=0.3))


def garch(step_count, flow):
    """The gradient of a volatility model's likelihood."""

    def compute_loss(unconstrained_parameters, returns):
        def step(variance, r):
            omega, alpha, beta = (
                jax.nn.softplus(unconstrained_parameters[0]),
                jax.nn.sigmoid(unconstrained_parameters[1]) / 4,
                jax.nn.sigmoid(unconstrained_parameters[2]) * 0.75,
            )
            return omega + alpha * r**2 + beta * variance, jnp.log(variance) + r**2 / variance

        return flow.scan(step, jnp.var(returns), returns)[1].mean()

    return jax.grad(compute_loss), (draw_normal(0, 3), draw_normal(1, step_count))


def holt_winters(step_count, flow):
    """The gradient of the error of seasonal exponential smoothing."""

    def compute_loss(unconstrained_parameters, series):
        def step(state, y):
            (level, trend, season), (a, b, c) = state, jax.nn.sigmoid(unconstrained_parameters) / 4
            residual = y - level - trend - season[0]
            return (
                level + trend + a * residual,
                trend + a * b * residual / 99,
                jnp.append(season[1:], season[0] + c * residual),
            ), residual

        return jnp.mean(flow.scan(step, (0.0, 0.0, jnp.zeros(24)), series)[1] ** 2)

    return jax.grad(compute_loss), (draw_normal(0, 3), draw_normal(1, step_count))


def echo_canceller(tap_count, flow):
    """An adaptive filter, by normalized least mean squares."""

    def cancel_echo(reference, microphone):
        def step(state, inputs):
            weights, window = state
            window = jnp.roll(window, 1).at[0].set(inputs[0])
            error = inputs[1] - weights @ window
            return (weights + 0.5 * error * window / (1e-3 + window @ window), window), error

        return flow.scan(step, (jnp.zeros(tap_count), jnp.zeros(tap_count)), (reference, microphone))[1]

    reference = draw_normal(0, 8000)
    return cancel_echo, (
        reference,
        jnp.convolve(reference, draw_normal(1, tap_count))[: len(reference)] + draw_normal(2, 8000, scale=0.01),
    )


def delay_line(sample_count, flow):
    """The gradient of a plucked string, which is a ring buffer."""

    def compute_energy(decay, ring):
        def step(ring, t):
            i, j = t % sample_count, (t + 1) % sample_count
            return ring.at[i].set(decay * (ring[i] + ring[j]) / 2), ring[i]

        return jnp.sum(flow.scan(step, ring, jnp.arange(4 * sample_count))[1] ** 2)

    return jax.grad(compute_energy), (jnp.float32(0.99), draw_normal(0, sample_count))


def attitude(step_count, flow):
    """The gradient of a rotation that is integrated from a gyroscope, with respect to its bias."""

    def compute_drift(bias, rates):
        def step(R, rate):
            rotation_vector = (rate - bias) / 100
            angle, K = jnp.linalg.norm(rotation_vector), jnp.cross(jnp.eye(3), rotation_vector)
            R = R @ (jnp.eye(3) + jnp.sin(angle) / angle * K + K @ K / 2)
            return R, R[2, 2]

        return flow.scan(step, jnp.eye(3), rates)[1].mean()

    return jax.grad(compute_drift), (draw_normal(0, 3, scale=0.01), draw_normal(1, step_count, 3))


SIZES = {
    garch: (1000, 100_000),
    holt_winters: (500, 50_000),
    echo_canceller: (8, 512),
    delay_line: (200, 5000),
    attitude: (200, 20_000),
}
PROGRAMS = index_by_name(kalman) | make_gradient_programs(kalman, hmm) | make_sized_programs(SIZES)
