"""Physical systems, stepped through time."""

import jax
import jax.numpy as jnp

from benchmarks.programs import draw_integers, draw_normal, make_gradient_programs, make_sized_programs


def lorenz(flow):
    """Runge and Kutta's method on the Lorenz system."""

    def compute_loss(p, start, h=1e-3):
        vector_field = lambda y: jnp.stack(
            [p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]]
        )

        def step(y, _):
            slopes = [vector_field(y)]
            for fraction in (0.5, 0.5, 1):
                slopes.append(vector_field(y + fraction * h * slopes[-1]))
            y += h / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
            return y, y

        return flow.scan(step, start, length=2000)[1].sum()

    return compute_loss, (jnp.array([10, 28, 8 / 3]), jnp.ones(3))


def diffusion(flow):
    """A reaction with nonlinear diffusion, on a ring."""

    def compute_mass(k, start):
        def step(_, u):
            curvature = jnp.roll(u, 1) + jnp.roll(u, -1) - 2 * u
            return u + 0.1 * jnp.tanh(k * u * u) * curvature + 0.001 * u * (1 - u * u)

        return flow.fori_loop(0, 1000, step, start).sum()

    return compute_mass, (abs(draw_normal(0, 4096)), draw_normal(1, 4096, scale=0.3))


def waves(side, flow):
    """The gradient of a trace with respect to the speed of sound."""

    def compute_loss(speed, pulse):
        def step(state, source):
            previous_u, u = state
            laplacian = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u
            next_u = (2 * u - previous_u + 0.2 * jax.nn.sigmoid(speed) * laplacian).at[1, 1].add(source)
            return (u, next_u), next_u[3]

        return jnp.sum(flow.scan(step, (jnp.zeros((side, side)),) * 2, pulse)[1] ** 2)

    return jax.grad(compute_loss), (draw_normal(0, side, side), draw_normal(1, 300))


def molecules(atom_count, flow):
    """The gradient of a short molecular dynamics run with respect to the force field."""

    def compute_loss(stiffness, start):
        def step(_, state):
            x, v = state
            offsets = x[:, None] - x[None]
            interaction = jnp.exp(-stiffness * jnp.sum(offsets**2, -1, keepdims=True))
            v += 0.01 * (jnp.sum(interaction * offsets, 1) - x)
            return x + 0.01 * v, v

        return jnp.sum(flow.fori_loop(0, 300, step, (start, jnp.zeros_like(start)))[0] ** 2)

    return jax.grad(compute_loss), (jnp.float32(1), draw_normal(0, atom_count, 3))


def epidemic(group_count, flow):
    """The gradient of the cases in an age-structured model with respect to its contacts."""

    def compute_loss(contacts, reported):
        def simulate_day(state, cases):
            susceptible, infected = state
            new_infections = susceptible * (1 - jnp.exp(-jax.nn.softplus(contacts) @ infected / (4 * group_count)))
            return (susceptible - new_infections, 0.9 * infected + new_infections), jnp.sum(
                (jnp.log(new_infections + 1e-4) - cases) ** 2
            )

        return flow.scan(simulate_day, (jnp.ones(group_count), jnp.full(group_count, 0.01)), reported)[1].mean()

    return jax.grad(compute_loss), (draw_normal(0, group_count, group_count), draw_normal(1, 365, group_count) - 6)


def spiking(neuron_count, flow):
    """A noisy network of leaky neurons, driven by an input."""

    def compute_firing_rate(recurrent, input_weights, stimulus, key):
        def step(v, x):
            spikes = (v > 1).astype(v.dtype)
            current = recurrent @ spikes + input_weights @ x[0] + 0.1 * jax.random.normal(x[1], v.shape)
            return 0.9 * v * (1 - spikes) + current, spikes

        return flow.scan(step, jnp.zeros(neuron_count), (stimulus, jax.random.split(key, len(stimulus))))[1].mean()

    weights = (
        draw_normal(0, neuron_count, neuron_count, scale=0.1 / neuron_count),
        draw_normal(1, neuron_count, neuron_count, scale=0.3 / neuron_count**0.5),
    )
    return compute_firing_rate, (*weights, draw_normal(2, 1000, neuron_count), jax.random.key(0))


def game_of_life(side, flow):
    """Conway's automaton on a torus, with the population of each generation."""

    def step(board, _):
        neighbor_count = sum(jnp.roll(board, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - board
        board = ((neighbor_count == 3) | ((board == 1) & (neighbor_count == 2))).astype(board.dtype)
        return board, board.sum()

    return (lambda board: flow.scan(step, board, length=200)), (draw_integers(0, 2, side, side),)


SIZES = {
    waves: (16, 128),
    molecules: (8, 96),
    epidemic: (8, 200),
    spiking: (16, 512),
    game_of_life: (16, 256),
}
PROGRAMS = make_gradient_programs(lorenz, diffusion) | make_sized_programs(SIZES)
