"""Small loops under `vmap`."""

import jax
import jax.numpy as jnp

from benchmarks.programs import BATCH_SIZES, draw_uniform, index_by_name, make_keys, make_sized_programs


def solve_lorenz(flow, r):
    """Bogacki and Shampine's pair, with a step size for each batch element."""

    def vector_field(y):
        return jnp.stack([10 * (y[1] - y[0]), y[0] * (r - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])

    def step(state):
        t, h, y = state
        h = jnp.minimum(h, 1 - t)
        a = vector_field(y)
        b = vector_field(y + h / 2 * a)
        c = vector_field(y + 0.75 * h * b)
        z = y + h * (2 * a + 3 * b + 4 * c) / 9
        error = h * (-5 / 72 * a + b / 12 + c / 9 - vector_field(z) / 8) / (1e-5 + 1e-5 * jnp.abs(z))
        error = jax.lax.stop_gradient(jnp.sqrt(jnp.mean(error**2)))
        h_next = jax.lax.stop_gradient(h * jnp.clip(0.9 * (error + 1e-9) ** (-1 / 3), 0.2, 5))
        return jnp.where(error < 1, t + h, t), h_next, jnp.where(error < 1, z, y)

    return flow.while_loop(lambda state: state[0] < 1, step, (0.0, 1e-3, jnp.array([1.0, 0, 0])))[2]


def adaptive_odes(flow):
    """A sweep over one parameter of the Lorenz system."""
    return jax.vmap(lambda r: solve_lorenz(flow, r)), (jnp.linspace(0, 21, 8000),)


def orbits(flow):
    """Kepler's equation, by Newton's method."""

    def solve_anomaly(e, mean):
        compute_residual = lambda x: x - e * jnp.sin(x) - mean
        return flow.while_loop(
            lambda x: jnp.abs(compute_residual(x)) > 1e-5,
            lambda x: x - compute_residual(x) / (1 - e * jnp.cos(x)),
            jnp.pi,
        )

    eccentricity, phase = draw_uniform(0, 2, 100_000)
    return jax.vmap(solve_anomaly), (0.95 * eccentricity, 6.28 * phase)


def ray_marching(flow):
    """The depth of each pixel in a scene with a torus above a floor."""

    def compute_distance(p):
        ring = jnp.hypot(jnp.hypot(p[0], p[2] - 4) - 1, p[1]) - 0.3
        return jnp.minimum(ring, p[1] + 1)

    def compute_depth(u, v):
        ray = jnp.array([u, v, 1.0]) / jnp.sqrt(u * u + v * v + 1)
        should_continue = lambda s: (s[0] < 100) & (s[1] < 20) & (compute_distance(s[1] * ray) > 1e-3)
        return flow.while_loop(should_continue, lambda s: (s[0] + 1, s[1] + compute_distance(s[1] * ray)), (0, 0.0))[1]

    return jax.vmap(jax.vmap(compute_depth, (0, None)), (None, 0)), (jnp.linspace(-1, 1, 250), jnp.linspace(-1, 1, 150))


def many_chains(flow):
    """Random-walk Metropolis."""

    def run_chain(key):
        def step(x, t):
            proposal_key, accept_key = jax.random.split(jax.random.fold_in(key, t))
            y = x + 0.5 * jax.random.normal(proposal_key, x.shape)
            x = flow.cond(jnp.log(jax.random.uniform(accept_key)) < 0.5 * (x @ x - y @ y), lambda: y, lambda: x)
            return x, x[0]

        return flow.scan(step, jnp.zeros(3), jnp.arange(200))[1]

    return jax.vmap(run_chain), (make_keys(500),)


def implied_volatility(batch_size, flow):
    """The volatility that explains each option's price, by bisection."""

    def price_call(volatility, strike, years):
        total_volatility = volatility * jnp.sqrt(years)
        d = (0.03 * years - jnp.log(strike)) / total_volatility + total_volatility / 2
        return jax.scipy.stats.norm.cdf(d) - strike * jnp.exp(-0.03 * years) * jax.scipy.stats.norm.cdf(
            d - total_volatility
        )

    def solve(price, strike, years):
        def bisect(bounds):
            low, high = bounds
            middle = (low + high) / 2
            return flow.cond(price_call(middle, strike, years) > price, lambda: (low, middle), lambda: (middle, high))

        return flow.while_loop(lambda bounds: bounds[1] - bounds[0] > 1e-5, bisect, (0.01, 3.0))[0]

    contracts = draw_uniform(0, batch_size, low=0.8, high=1.25), draw_uniform(1, batch_size, low=0.25, high=2)
    return jax.vmap(solve), (price_call(draw_uniform(2, batch_size, low=0.15, high=0.6), *contracts), *contracts)


def gene_expression(batch_size, flow):
    """Gillespie's algorithm for the RNA and protein in each cell."""
    changes = jnp.array([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def simulate_cell(key):
        def react(state):
            t, counts, key = state
            key, time_key, reaction_key = jax.random.split(key, 3)
            rates = jnp.array([2.0, 0.5 * counts[0], 1.0 * counts[0], 0.2 * counts[1]])
            reaction = jax.random.choice(reaction_key, 4, p=rates / rates.sum())
            return t + jax.random.exponential(time_key) / rates.sum(), counts + changes[reaction], key

        return flow.while_loop(lambda state: state[0] < 1.5, react, (0.0, jnp.array([1, 0]), key))[1]

    return jax.vmap(simulate_cell), (make_keys(batch_size),)


def photons(batch_size, flow):
    """Packets of light scatter in a slab of tissue until they exit or are absorbed."""

    def simulate_packet(key, g=0.7):
        def scatter(state):
            depth, cosine, weight, key = state
            key, sample_key = jax.random.split(key)
            path, polar, azimuth = jax.random.uniform(sample_key, (3,))
            scatter_cosine = (1 + g**2 - ((1 - g**2) / (1 - g + 2 * g * polar)) ** 2) / (2 * g)
            transverse = jnp.sqrt(jnp.maximum((1 - cosine**2) * (1 - scatter_cosine**2), 0)) * jnp.cos(
                2 * jnp.pi * azimuth
            )
            return depth - cosine * jnp.log1p(-path), cosine * scatter_cosine + transverse, 0.85 * weight, key

        is_active = lambda state: (state[0] >= 0) & (state[0] < 4) & (state[2] > 0.01)
        depth, _, weight, _ = flow.while_loop(is_active, scatter, (0.0, 1.0, 1.0, key))
        return jnp.array([depth < 0, depth >= 4]) * weight

    return jax.vmap(simulate_packet), (make_keys(batch_size),)


def neurons(batch_size, flow):
    """The spikes of a Hodgkin-Huxley neuron, for a range of currents."""

    def count_spikes(current, dt=0.1):
        def step(_, state):
            v, gates, count = state
            ramp = lambda x: jnp.where(x == 0, 1, x / -jnp.expm1(-x))
            opening = jnp.array([ramp((v + 40) / 10), 0.07 * jnp.exp(-(v + 65) / 20), 0.1 * ramp((v + 55) / 10)])
            closing = jnp.array(
                [4 * jnp.exp(-(v + 65) / 18), jax.nn.sigmoid((v + 35) / 10), jnp.exp(-(v + 65) / 80) / 8]
            )
            m, h, n = gates = (gates + dt * opening) / (1 + dt * (opening + closing))
            conductances = jnp.array([120 * m**3 * h, 36 * n**4, 0.3])
            drive = current + conductances @ jnp.array([50, -77, -54.4])
            next_v = (v + dt * drive) / (1 + dt * conductances.sum())
            return next_v, gates, count + ((v < 0) & (next_v >= 0))

        v, _, count = flow.fori_loop(0, 50, step, (-65.0, jnp.array([0.05, 0.6, 0.32]), 0))
        return v, count

    return jax.vmap(count_spikes), (draw_uniform(0, batch_size, high=20),)


def stellar_orbits(batch_size, flow):
    """Leapfrog orbits in the potential of a disc and a halo, with each star's greatest height."""

    def compute_potential(x):
        disc = -1 / jnp.sqrt(x[0] ** 2 + x[1] ** 2 + (0.6 + jnp.sqrt(x[2] ** 2 + 0.01)) ** 2)
        r = jnp.linalg.norm(x)
        return disc - 2 * jnp.log1p(r / 2) / r

    def integrate_orbit(x, v, dt=0.05):
        def step(state, _):
            x, v = state
            x += dt / 2 * v
            v -= dt * jax.grad(compute_potential)(x)
            return (x + dt / 2 * v, v), abs(x[2])

        (x, _), heights = flow.scan(step, (x, v), length=100)
        return x, heights.max()

    draw_perturbation = lambda seed: draw_uniform(seed, batch_size, 3, low=-0.2, high=0.2)
    return jax.vmap(integrate_orbit), (
        jnp.array([1.0, 0, 0]) + draw_perturbation(0),
        jnp.array([0, 0.8, 0]) + draw_perturbation(1),
    )


def inventories(batch_size, flow):
    """The cost of each reordering rule, with random demand and deliveries that take 3 days."""

    def compute_cost(reorder_at, order_up_to, key):
        def simulate_day(state, key):
            stock, on_order = state
            stock += on_order[0] - jnp.floor(5 * jax.random.exponential(key))
            position = stock + on_order[1:].sum()
            order = jnp.where(position < reorder_at, order_up_to - position, 0)
            daily_cost = jnp.maximum(stock, 0) + 9 * jnp.maximum(-stock, 0) + 30 * (order > 0)
            return (stock, jnp.append(on_order[1:], order)), daily_cost

        return flow.scan(simulate_day, (order_up_to, jnp.zeros(3)), jax.random.split(key, 52))[1].mean()

    return jax.vmap(compute_cost), (
        draw_uniform(0, batch_size, low=5, high=25),
        draw_uniform(1, batch_size, low=30, high=60),
        make_keys(batch_size),
    )


def decay_fits(batch_size, flow):
    """A Levenberg-Marquardt fit of the signal's decay in each voxel."""
    echoes = jnp.linspace(0.1, 3, 8)
    compute_signal = lambda p: p[0] * jnp.exp(-p[1] * echoes) + p[2]

    def fit(measured):
        def step(state):
            p, damping, _, count = state
            J, residual = jax.jacfwd(compute_signal)(p), measured - compute_signal(p)
            change = jnp.linalg.solve(J.T @ J + damping * jnp.eye(3), J.T @ residual)
            is_improved = jnp.sum((measured - compute_signal(p + change)) ** 2) < jnp.sum(residual**2)
            return (
                jnp.where(is_improved, p + change, p),
                damping * jnp.where(is_improved, 0.2, 5),
                abs(change).max(),
                count + 1,
            )

        should_continue = lambda state: (state[2] > 1e-3) & (state[3] < 8)
        return flow.while_loop(should_continue, step, (jnp.array([1.0, 1, 0]), 0.01, jnp.inf, 0))[0]

    true_parameters = draw_uniform(0, batch_size, 3, low=0.6, high=1.6) * jnp.array([1, 1, 0.1])
    return jax.vmap(fit), (
        jax.vmap(compute_signal)(true_parameters) + draw_uniform(1, batch_size, 8, low=-0.01, high=0.01),
    )


SIZES = {
    implied_volatility: BATCH_SIZES,
    gene_expression: BATCH_SIZES,
    photons: BATCH_SIZES,
    neurons: BATCH_SIZES,
    stellar_orbits: BATCH_SIZES,
    inventories: BATCH_SIZES,
    decay_fits: BATCH_SIZES,
}
PROGRAMS = index_by_name(adaptive_odes, orbits, ray_marching, many_chains) | make_sized_programs(SIZES)
