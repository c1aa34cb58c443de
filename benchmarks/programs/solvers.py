"""Iterative methods for equations, fixed points and fits."""

import jax
import jax.numpy as jnp

from benchmarks.programs import draw_normal, draw_uniform, make_sized_programs


def conjugate_gradients(side, flow):
    """Poisson's equation on a square."""

    def laplacian(u):
        padded = jnp.pad(u, 1)
        return 4 * u - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]

    def solve(b):
        def step(state):
            x, residual, direction, squared_norm = state
            operator_direction = laplacian(direction)
            step_size = squared_norm / jnp.vdot(direction, operator_direction)
            residual -= step_size * operator_direction
            next_squared_norm = jnp.vdot(residual, residual)
            return (
                x + step_size * direction,
                residual,
                residual + next_squared_norm / squared_norm * direction,
                next_squared_norm,
            )

        initial_squared_norm = jnp.vdot(b, b)
        return flow.while_loop(
            lambda state: state[3] > 1e-10 * initial_squared_norm, step, (jnp.zeros_like(b), b, b, initial_squared_norm)
        )[0]

    return solve, (draw_normal(0, side, side),)


def tridiagonal_gradient(row_count, flow):
    """The gradient of a solution by Thomas's algorithm."""

    def compute_loss(diagonal, lower, upper, b):
        def eliminate(previous, row):
            subdiagonal, main_diagonal, superdiagonal, value = row
            pivot = main_diagonal - subdiagonal * previous[0]
            reduced = superdiagonal / pivot, (value - subdiagonal * previous[1]) / pivot
            return reduced, reduced

        def substitute(next_x, row):
            x = row[1] - row[0] * next_x
            return x, x

        rows = flow.scan(eliminate, (0.0, 0.0), (lower, diagonal, upper, b))[1]
        return jnp.sum(flow.scan(substitute, 0.0, rows, reverse=True)[1] ** 2)

    return jax.grad(compute_loss), (
        2 + draw_uniform(0, row_count),
        *(draw_uniform(seed, row_count, low=-1) for seed in (1, 2, 3)),
    )


def pagerank(node_count, flow):
    """Power iteration until the ranks converge."""

    def compute_ranks(links):
        def step(state):
            transitions = jax.nn.softmax(4 * links, 0)
            return 0.99 * transitions @ state[0] + 0.01 / node_count, state[0], state[2] + 1

        should_continue = lambda state: (abs(state[0] - state[1]).sum() > 1e-6) & (state[2] < 200)
        return flow.while_loop(should_continue, step, (jnp.zeros(node_count).at[0].set(1), jnp.zeros(node_count), 0))[0]

    return compute_ranks, (draw_normal(0, node_count, node_count),)


def sinkhorn(point_count, flow):
    """The gradient of a distance between two point clouds."""

    def compute_distance(x, y):
        def step(_, f):
            cost = jnp.sum((x[:, None] - y) ** 2, -1)
            g = -jax.nn.logsumexp(f[:, None] - cost, 0)
            return -jax.nn.logsumexp(g - cost, 1)

        return flow.fori_loop(0, 100, step, jnp.zeros(point_count)).mean()

    return jax.grad(compute_distance), (draw_normal(0, point_count, 2), draw_normal(1, point_count, 2))


def k_means(point_count, flow):
    """Lloyd's iteration for 8 clusters."""

    def cluster(x):
        def step(centers, _):
            distances = jnp.sum((x[:, None] - centers) ** 2, -1)
            labels = distances.argmin(1)
            counts = jnp.bincount(labels, length=8)
            return jax.ops.segment_sum(x, labels, 8) / jnp.maximum(counts, 1)[:, None], distances.min(1).mean()

        return flow.scan(step, x[:8], length=30)

    return cluster, (draw_normal(0, point_count, 3) + draw_normal(1, 8, 3, scale=3)[jnp.arange(point_count) % 8],)


def lasso(feature_count, flow):
    """Cyclic coordinate descent."""

    def fit(X, y):
        def update(t, state):
            w, residual = state
            j = t % feature_count
            norm = X[:, j] @ X[:, j]
            correlation = X[:, j] @ residual + norm * w[j]
            new_weight = jnp.sign(correlation) * jnp.maximum(abs(correlation) - 0.05 * len(y), 0) / norm
            return w.at[j].set(new_weight), residual - (new_weight - w[j]) * X[:, j]

        return flow.fori_loop(0, 20 * feature_count, update, (jnp.zeros(feature_count), y))[0]

    return fit, (draw_normal(0, 4 * feature_count, feature_count), draw_normal(1, 4 * feature_count, scale=2))


def riccati(state_size, flow):
    """The feedback gains of a linear-quadratic regulator."""

    def compute_gains(A, B):
        def step(P, _):
            K = jnp.linalg.solve(jnp.eye(B.shape[1]) + B.T @ P @ B, B.T @ P @ A)
            return jnp.eye(state_size) + A.T @ P @ (A - B @ K), K

        return flow.scan(step, jnp.eye(state_size), length=500, reverse=True)[1]

    return compute_gains, (
        draw_normal(0, state_size, state_size, scale=0.8 / state_size**0.5),
        draw_normal(1, state_size, state_size // 2),
    )


def tracking(link_count, flow):
    """Damped least squares that keep an arm's end effector on a path."""

    def track_path(lengths, path):
        compute_position = lambda angles: jnp.stack([lengths @ f(jnp.cumsum(angles)) for f in (jnp.cos, jnp.sin)])

        def step(angles, target):
            J = jax.jacfwd(compute_position)(angles)
            angles += J.T @ jnp.linalg.solve(J @ J.T + 0.1 * jnp.eye(2), target - compute_position(angles))
            return angles, compute_position(angles)

        return flow.scan(step, jnp.full(link_count, 1 / link_count), path)[1]

    t = jnp.linspace(0, 3, 1000)
    return track_path, (jnp.full(link_count, 1 / link_count), 0.7 * jnp.stack([jnp.cos(t), jnp.sin(t)], 1))


SIZES = {
    conjugate_gradients: (16, 128),
    tridiagonal_gradient: (200, 50_000),
    pagerank: (32, 1000),
    sinkhorn: (16, 256),
    k_means: (100, 10_000),
    lasso: (10, 200),
    riccati: (4, 24),
    tracking: (3, 24),
}
PROGRAMS = make_sized_programs(SIZES)
