"""Loops over one large state whose elements interact in every step."""

import jax
import jax.numpy as jnp

from benchmarks.programs import draw_normal, index_by_name


def kepler_equations(flow):
    """Newton's method on an array, until its worst element has converged."""

    def solve(eccentricity, mean):
        compute_residual = lambda x: x - eccentricity * jnp.sin(x) - mean
        update = lambda x: x - compute_residual(x) / (1 - eccentricity * jnp.cos(x))
        return flow.while_loop(lambda x: abs(compute_residual(x)).max() > 1e-5, update, jnp.full_like(mean, jnp.pi))

    return solve, (jnp.linspace(0, 0.9, 100_000), abs(draw_normal(0, 100_000)) % 6)


def wave_equation(flow):
    def record_surface(speed, u):
        def step(carry, _):
            previous, u = carry
            laplacian = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u
            return (u, 2 * u - previous + speed * laplacian), u[0]

        return flow.scan(step, (u, u), length=200)[1]

    return record_surface, (0.2 * jax.nn.sigmoid(draw_normal(0, 384, 384)), draw_normal(1, 384, 384))


def poisson_equation(flow):
    """Conjugate gradients on a five-point stencil."""

    def step(carry):
        x, residual, direction, norm = carry
        padded = jnp.pad(direction, 1)
        image = 4.001 * direction - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]
        length = norm / (direction * image).sum()
        residual = residual - length * image
        new_norm = (residual**2).sum()
        return x + length * direction, residual, residual + new_norm / norm * direction, new_norm

    solve = lambda b: flow.while_loop(lambda carry: carry[3] > 1e-4, step, (0 * b, b, b, (b**2).sum()))[0]
    return solve, (draw_normal(0, 256, 256),)


def log_sinkhorn(flow):
    def compute_potential(cost):
        def step(_, g):
            f = -jax.nn.logsumexp(g - cost, 1)
            return -jax.nn.logsumexp(f[:, None] - cost, 0)

        return flow.fori_loop(0, 50, step, jnp.zeros(len(cost)))

    return compute_potential, (draw_normal(0, 512, 512) ** 2,)


def gravitating_bodies(flow):
    def step(_, carry):
        x, v = carry
        offsets = x - x[:, None]
        v = v + 1e-5 * (offsets * ((offsets**2).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)
        return x + 1e-2 * v, v

    return lambda x: flow.fori_loop(0, 50, step, (x, 0 * x))[0], (draw_normal(0, 512, 3),)


def systematic_resampling(flow, count=2048):
    def step(particles, inputs):
        move_key, resample_key = jax.random.split(inputs[1])
        particles = 0.9 * particles + 0.3 * jax.random.normal(move_key, (count,))
        weights = jax.nn.softmax(-0.5 * (inputs[0] - particles) ** 2)
        positions = (jnp.arange(count) + jax.random.uniform(resample_key)) / count
        return particles[jnp.searchsorted(jnp.cumsum(weights), positions)], weights @ particles

    # Resampling amplifies rounding, so the two sides agree only to the filter's Monte Carlo error.
    estimate_mean = lambda *inputs: flow.scan(step, jnp.zeros(count), inputs)[1].mean()
    return estimate_mean, (1 + draw_normal(0, 100, scale=0.3), jax.random.split(jax.random.key(0), 100))


def logistic_leapfrog(flow):
    def integrate(features, labels, position):
        compute_log_density = lambda w: jnp.sum(labels * (features @ w) - jnp.logaddexp(0, features @ w)) - w @ w / 2

        def step(_, carry):
            momentum = carry[1] + 1e-3 * jax.grad(compute_log_density)(carry[0])
            return carry[0] + 1e-3 * momentum, momentum

        return flow.fori_loop(0, 200, step, (position, position))

    return integrate, (draw_normal(0, 5000, 24), jnp.float32(draw_normal(1, 5000) > 0), draw_normal(2, 24, scale=0.1))


def perceptron_training(flow):
    def compute_loss(weights, x):
        return ((jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[1]) @ weights[2] - jnp.sin(x[:, :1])) ** 2).mean()

    def step(weights, x):
        loss, gradients = jax.value_and_grad(compute_loss)(weights, x)
        return jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradients), loss

    weights = [draw_normal(i, *shape, scale=0.15) for i, shape in enumerate([(8, 64), (64, 64), (64, 1)])]
    return lambda weights, batches: flow.scan(step, weights, batches)[1], (weights, draw_normal(3, 200, 64, 8))


def split_step_fourier(flow):
    def propagate(field):
        dispersion = jnp.exp(-0.5j * jnp.fft.fftfreq(len(field)) ** 2)
        step = lambda _, u: jnp.fft.ifft(dispersion * jnp.fft.fft(u * jnp.exp(0.001j * abs(u) ** 2)))
        return abs(flow.fori_loop(0, 500, step, field + 0j))

    return propagate, (draw_normal(0, 1024),)


PROGRAMS = index_by_name(
    kepler_equations,
    wave_equation,
    poisson_equation,
    log_sinkhorn,
    gravitating_bodies,
    systematic_resampling,
    logistic_leapfrog,
    perceptron_training,
    split_step_fourier,
)
