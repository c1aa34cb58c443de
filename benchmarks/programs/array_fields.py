"""Loops over whole arrays from twelve fields. Nothing is tuned to them. They are `float64` with `--x64`."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.programs import draw_uniform, make_sized_programs

STEP_COUNT = 100
LATTICE_VELOCITIES = np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1], [1, 1], [-1, 1], [-1, -1], [1, -1]])
LATTICE_WEIGHTS = np.array([16, 4, 4, 4, 4, 1, 1, 1, 1]) / 36


def iterate(flow, step, *state):
    return lambda *state: flow.fori_loop(0, STEP_COUNT, lambda _, state: step(*state), state), state


def compute_laplacian(u):
    return jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - 4 * u


def lattice_boltzmann(side, flow):
    def step(populations):
        velocities = jnp.asarray(LATTICE_VELOCITIES, populations.dtype)
        density = populations.sum(0)
        u = jnp.einsum("qd,qxy->dxy", velocities, populations) / density
        projections = 3 * jnp.einsum("qd,dxy->qxy", velocities, u)
        equilibrium = weights * density * (1 + projections + projections**2 / 2 - 1.5 * (u**2).sum(0))
        relaxed = populations + 1.2 * (equilibrium - populations)
        return (jnp.stack([jnp.roll(x, shift, (0, 1)) for x, shift in zip(relaxed, LATTICE_VELOCITIES, strict=True)]),)

    weights = jnp.asarray(LATTICE_WEIGHTS)[:, None, None]
    return iterate(flow, step, weights * draw_uniform(0, 9, side, side, low=0.95, high=1.05))


def maxwell_grid(side, flow):
    def step(e, hx, hy):
        hx, hy = hx - 0.5 * jnp.diff(e, axis=1), hy + 0.5 * jnp.diff(e, axis=0)
        return e.at[1:-1, 1:-1].add(0.5 * (jnp.diff(hy[:, 1:-1], axis=0) - jnp.diff(hx[1:-1], axis=1))), hx, hy

    return iterate(flow, step, draw_uniform(0, side, side), jnp.zeros((side, side - 1)), jnp.zeros((side - 1, side)))


def reaction_diffusion(side, flow):
    def step(u, v):
        rate = u * v * v
        return u + 0.16 * compute_laplacian(u) - rate + 0.035 * (1 - u), v + 0.08 * compute_laplacian(
            v
        ) + rate - 0.1 * v

    return iterate(flow, step, draw_uniform(0, side, side, low=0.5), draw_uniform(1, side, side, high=0.25))


def coupled_oscillators(count, flow):
    def step(phases, frequencies, coupling):
        drift = frequencies + (coupling * jnp.sin(phases - phases[:, None])).mean(1)
        return phases + 0.05 * drift, frequencies, coupling

    return iterate(flow, step, draw_uniform(0, count, high=6), draw_uniform(1, count), draw_uniform(2, count, count))


def flocking(count, flow):
    def step(x, v):
        weights = jnp.exp(-((x - x[:, None]) ** 2).sum(-1))
        v = 0.9 * v + 0.1 * weights @ v / weights.sum(1, keepdims=True)
        v = v / jnp.linalg.norm(v, axis=1, keepdims=True)
        return x + 0.02 * v, v

    return iterate(flow, step, draw_uniform(0, count, 2, high=5), draw_uniform(1, count, 2, low=0.1))


def age_structured_epidemics(region_count, flow):
    def simulate(contacts, infected):
        def step(carry, _):
            susceptible, exposed, infected = carry
            new = susceptible * -jnp.expm1(-infected @ contacts)
            return (susceptible - new, 0.8 * exposed + new, 0.85 * infected + 0.2 * exposed), new.sum(1)

        return flow.scan(step, (1 - infected, 0 * infected, infected), length=STEP_COUNT)[1]

    return simulate, (draw_uniform(0, 16, 16, high=0.05), draw_uniform(1, region_count, 16, high=0.01))


def short_rate_paths(path_count, flow):
    def price_bond(rates, key):
        def step(carry, key):
            rates, integral = carry
            noise = jax.random.normal(key, rates.shape)
            rates = abs(rates + 0.02 * (0.03 - rates) + 0.01 * jnp.sqrt(rates) * noise)
            return (rates, integral + rates / 12), None

        return jnp.exp(-flow.scan(step, (rates, 0 * rates), jax.random.split(key, STEP_COUNT))[0][1]).mean()

    return price_bond, (draw_uniform(0, path_count, high=0.05), jax.random.key(0))


def adapting_neurons(count, flow):
    def count_spikes(currents):
        def step(carry, current):
            v, u, total = carry
            v, u = v + 0.5 * (0.04 * v * v + 5 * v + 140 - u + current), u + 0.01 * (0.2 * v - u)
            has_fired = v > 30
            return (jnp.where(has_fired, -65, v), u + 8 * has_fired, total + has_fired), None

        zeros = 0 * currents[0]
        return flow.scan(step, (zeros - 65, zeros - 13, zeros), currents)[0][2].mean()

    return count_spikes, (draw_uniform(0, STEP_COUNT, count, high=20),)


def filter_bank(band_count, flow):
    def compute_envelopes(coefficients, samples):
        def step(carry, x):
            first, second, envelope = carry
            y = coefficients[0] * x[:, None] + first
            envelope = jnp.maximum(0.99 * envelope, abs(y))
            return (second + coefficients[1] * y, -coefficients[2] * y, envelope), envelope.mean(1)

        return flow.scan(step, (jnp.zeros((2, band_count)),) * 3, samples)[1]

    return compute_envelopes, (draw_uniform(0, 3, band_count, high=0.9), draw_uniform(1, 20 * STEP_COUNT, 2, low=-1))


def nonnegative_factorization(size, flow):
    def step(w, h, data):
        h = h * (w.T @ data) / (w.T @ w @ h + 1e-6)
        return w * (data @ h.T) / (w @ (h @ h.T) + 1e-6), h, data

    return iterate(flow, step, draw_uniform(0, size, 10), draw_uniform(1, 10, size), draw_uniform(2, size, size))


def lorenz96_ensemble(member_count, flow):
    def step(x):
        compute_slope = lambda x: (jnp.roll(x, -1, 1) - jnp.roll(x, 2, 1)) * jnp.roll(x, 1, 1) - x + 8
        return (x + 0.005 * compute_slope(x + 0.0025 * compute_slope(x)),)

    return iterate(flow, step, draw_uniform(0, member_count, 40, high=8))


def selection_and_mutation(locus_count, flow):
    def step(frequencies, fitness):
        marginal = jnp.einsum("lab,lb->la", fitness, frequencies)
        frequencies = frequencies * marginal / (frequencies * marginal).sum(1, keepdims=True)
        return 0.999 * frequencies + 0.001 / 4, fitness

    return iterate(flow, step, jnp.full((locus_count, 4), 0.25), draw_uniform(0, locus_count, 4, 4, low=0.9))


PROGRAMS = make_sized_programs(
    {
        lattice_boltzmann: (24, 96, 250),
        maxwell_grid: (40, 200, 700),
        reaction_diffusion: (32, 150, 600),
        coupled_oscillators: (30, 150, 600),
        flocking: (40, 200, 700),
        age_structured_epidemics: (20, 500, 10_000),
        short_rate_paths: (300, 10_000, 200_000),
        adapting_neurons: (300, 10_000, 200_000),
        filter_bank: (24, 256, 4000),
        nonnegative_factorization: (40, 200, 800),
        lorenz96_ensemble: (20, 400, 8000),
        selection_and_mutation: (100, 3000, 80_000),
    }
)
