"""Loops that an unconditional rewrite would make slower, to run or to compile."""

import jax
import jax.numpy as jnp

from benchmarks.programs import draw_integers, draw_normal, index_by_name


def filtered_inputs(flow):
    """A convolution of each input, which is slower when done for many steps at once."""

    def run(kernel, xs):
        step = lambda h, x: (jnp.tanh(h / 2 + jnp.convolve(x, kernel, "same")), None)
        return flow.scan(step, xs[0], xs)[0]

    return run, (draw_normal(0, 9), draw_normal(1, 2000, 256))


def filtered_state_gradient(flow):
    """The gradient of a convolution of the carry."""

    def compute_loss(kernel, xs):
        return flow.scan(lambda h, x: (jnp.tanh(jnp.convolve(h + x, kernel, "same")), None), xs[0], xs)[0].sum()

    return jax.grad(compute_loss), (draw_normal(0, 5, scale=0.2), draw_normal(1, 2000, 16))


def histograms(flow):
    """A few updates to a long array in each step."""

    def run(ids):
        step = lambda total, row: (0.9 * total + jnp.zeros(2000).at[row].add(1.0), None)
        return flow.scan(step, jnp.zeros(2000), ids)[0]

    return run, (draw_integers(0, 2000, 500, 8),)


def nearest_centers(flow):
    """Long argmin and argmax reductions."""

    def run(x, centers):
        def step(_, c):
            nearest, farthest = jnp.abs(x[:, None] - c).argmin(1), jnp.abs(x[:, None] - c).argmax(1)
            return 0.9 * c + 0.1 * x[nearest[:16]] + farthest.mean() / 1e3

        return flow.fori_loop(0, 20, step, centers)

    return run, (draw_normal(0, 50_000), draw_normal(1, 16))


def row_dots(flow):
    """Memory-bound dots that do not depend on the carry."""

    def run(W, xs):
        return flow.scan(lambda h, x: (jnp.tanh(h + jnp.einsum("ij,ij->i", x, W)), None), jnp.zeros(len(W)), xs)[0]

    return run, (draw_normal(0, 64, 64, scale=0.1), draw_normal(1, 2000, 64, 64))


def replay_buffer(flow):
    """A gather from a large constant, in a branch that is seldom taken."""

    def run(key, buffer):
        def step(w, t):
            update_weights = lambda: (
                w + buffer[jax.random.randint(jax.random.fold_in(key, t), (32,), 0, len(buffer))].mean(0)
            )
            return flow.cond(t % 10 == 0, update_weights, lambda: 0.99 * w), None

        return flow.scan(step, jnp.zeros(16), jnp.arange(5000))[0]

    return run, (jax.random.key(0), draw_normal(0, 10_000, 16))


def saved_rows(flow):
    """A branch that writes to a buffer, in a while loop under `vmap`."""

    def run(steps, x):
        def step(s):
            i, x, rows = s
            return i + 1, jnp.sin(x) + 0.1, flow.cond(i % 2 == 0, lambda: rows.at[i % 10].set(x), lambda: rows)

        return flow.while_loop(lambda s: s[0] < steps, step, (0, x, jnp.zeros((10, 10))))[2]

    return jax.vmap(run), (40 + draw_integers(0, 24, 128), draw_normal(0, 128, 10))


def many_inverses(flow):
    """A body that is long if its linear algebra is unrolled."""

    def step(_, A):
        for k in range(12):
            A = jnp.linalg.inv(A @ A.T + (1 + k) * jnp.eye(8))
        return A

    return (lambda A: flow.fori_loop(0, 50, step, A)), (draw_normal(0, 8, 8),)


def many_cheap_branches(flow):
    """Branches that cost less than grouping the batch elements by branch."""
    branches = [lambda x, k=k: jnp.sin(x * k) + k for k in range(32)]
    return jax.vmap(lambda i, x: flow.switch(i, branches, x)), (jnp.arange(4096) % 32, draw_normal(0, 4096, 8))


PROGRAMS = index_by_name(
    filtered_inputs,
    filtered_state_gradient,
    histograms,
    nearest_centers,
    row_dots,
    replay_buffer,
    saved_rows,
    many_inverses,
    many_cheap_branches,
)
