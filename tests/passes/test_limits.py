"""Passes add little memory and little code at any size, and move nothing that XLA runs faster inside the loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stagedflow as sf
from tests.reports import get_applied_passes, get_temp_bytes


def create_abstract_arrays(*shapes):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def compute_gradient(program, flow, *args):
    def compute_loss(*args):
        return sum(y.sum() for y in program(flow, *args))

    return jax.grad(compute_loss)(*args)


def run_rnn(flow, weights, xs, reverse=False):
    def step(h, x):
        h = jnp.tanh(h @ weights[0] + x @ weights[1])
        return h, h @ weights[2]

    return flow.scan(step, xs[0], xs, reverse=reverse)


def run_nested_rnn(flow, weights, xs):
    def step(h, x):
        return run_rnn(flow, weights, x @ weights[0] + h)[0], None

    return flow.scan(step, xs[0, 0], xs)[0]


def run_with_large_invariant(flow, x, y):
    def step(_, carry):
        return carry + jnp.argmin(jnp.exp(x[:, None] - y) + carry, 0)

    return flow.fori_loop(0, 9, step, y)


def run_with_many_invariants(flow, weights, h):
    def step(_, h):
        for divisor in range(2, 14):
            h = h + jnp.argmax(jnp.exp(weights / divisor) * h, 1)
        return h

    return flow.fori_loop(0, 9, step, h)


def run_random_walk(flow, x):
    key = jax.random.key(0)

    def step(i, x):
        return x / 2 + jax.random.normal(jax.random.fold_in(key, i), x.shape)

    return flow.fori_loop(0, 1_000_003, step, x)


def run_with_wide_outputs(flow, weights, xs):
    def step(h, x):
        return jnp.sin(h + x), jax.nn.logsumexp(jnp.tanh(h @ weights) ** 2)

    return flow.scan(step, xs[0], xs)[1]


def run_leaky_relu(flow, h):
    def step(_, h):
        for threshold in (0, 1):
            h = jnp.where(h > threshold, h, h / 2)
        return h

    return [flow.fori_loop(0, 300, step, h)]


def run_convolution(flow, kernel, xs):
    def step(h, x):
        return jnp.tanh(jnp.convolve(h + x, kernel, "same")), x

    return flow.scan(step, xs[0], xs)


def invert_repeatedly(flow, matrices):
    def step(_, matrices):
        return jnp.linalg.inv(matrices @ matrices)

    return flow.fori_loop(0, 3, step, matrices)


def run_pairwise_argmax(flow, x):
    def step(_, x):
        return x + abs(x[:, None] - x).argmax(0)

    return flow.fori_loop(0, 3, step, x)


# A program, and the shapes of its arguments.
MEMORY_CASES = {
    "prime length": (run_rnn, (3, 256, 256), (50_021, 256)),
    "prime length, reversed": (partial(run_rnn, reverse=True), (3, 64, 64), (30_011, 8, 64)),
    "gradient": (partial(compute_gradient, run_rnn), (3, 1024, 1024), (211, 4, 1024)),
    "large invariant": (run_with_large_invariant, (200_000,), (500,)),
    "many invariants": (run_with_many_invariants, (1000, 1000), (1000,)),
    "random walk": (run_random_walk, (50,)),
    "wide outputs": (run_with_wide_outputs, (16, 20_000), (10_007, 16)),
    "nested": (run_nested_rnn, (3, 128, 128), (101, 5003, 128)),
    "masks as residuals": (partial(compute_gradient, run_leaky_relu), (100_000,)),
    "convolution": (partial(compute_gradient, run_convolution), (5,), (20_011, 8)),
    "many small matrices": (invert_repeatedly, (300_000, 3, 3)),
    "argmax": (run_pairwise_argmax, (20_000,)),
}


@pytest.mark.parametrize("name", MEMORY_CASES)
def test_memory_is_close_to_lax(name):
    program, *shapes = MEMORY_CASES[name]
    sf_bytes, lax_bytes = (
        get_temp_bytes(partial(program, flow), *create_abstract_arrays(*shapes)) for flow in (sf, lax)
    )
    assert sf_bytes <= 1.25 * lax_bytes + 16e6


def dot_rows_with_weights(weights, x):
    return jnp.einsum("ij,ij->i", weights, x)


def dot_rows_with_themselves(_, x):
    return jnp.einsum("ij,ij->i", x, x)


def square_matrix(_, x):
    return x @ x


def convolve_with_weights(weights, x):
    return jnp.convolve(x, weights)


def scatter_weight(weight, x):
    return jnp.zeros(3000).at[x.astype(int)].add(weight)


def find_farthest(weights, x):
    return abs(weights[:, None] - x).argmax(1)


# An operation on the weights and one step's `x`, and the shapes of the weights and of the xs.
SLOWER_WHEN_BATCHED = [
    (dot_rows_with_weights, (32, 200), (999, 32, 200)),
    (dot_rows_with_themselves, (), (999, 500, 16)),
    (square_matrix, (), (999, 20, 20)),
    (convolve_with_weights, (3,), (999, 100)),
    (scatter_weight, (), (999, 6)),
    (find_farthest, (2000,), (999, 20)),
]


@pytest.mark.parametrize(("operation", "weight_shape", "xs_shape"), SLOWER_WHEN_BATCHED)
def test_operation_that_is_slower_when_batched_stays_in_loop(operation, weight_shape, xs_shape):
    def run(weights, xs):
        def step(h, x):
            return jnp.tanh(h + operation(weights, x).sum()), None

        return sf.scan(step, 0.0, xs)[0]

    assert get_applied_passes(run, *create_abstract_arrays(weight_shape, xs_shape)) <= {"hoist_invariants", "kernels"}


def test_rng_in_rarely_taken_branch_stays_in_loop():
    def run(seed):
        key = jax.random.key(seed.astype(int))

        def step(i, x):
            def draw_sample():
                return jax.random.normal(jax.random.fold_in(key, i))

            return sf.cond(i % 100 == 0, draw_sample, lambda: x)

        return sf.fori_loop(0, 1000, step, 0.0)

    assert get_applied_passes(run, *create_abstract_arrays(())) <= {"hoist_invariants", "kernels"}


def test_code_size_is_bounded():
    def step(_, matrix):
        for offset in range(10):
            matrix = jnp.linalg.inv(matrix + offset)
        return matrix

    def run(matrix):
        return sf.fori_loop(0, 9, step, matrix)

    assert jax.jit(run).lower(*create_abstract_arrays((7, 7))).as_text().count("\n") < 1500


@pytest.mark.without_kernels
def test_expensive_invariant_is_guarded_by_while_predicate():
    def solve(flow, matrix, x):
        def is_large(x):
            return x.sum() > 1

        def step(x):
            return jnp.linalg.inv(matrix) @ x

        return flow.while_loop(is_large, step, x)

    matrix = 2 * jnp.eye(32)
    assert "hoist_invariants" in get_applied_passes(partial(solve, sf), matrix, matrix[0])
    assert "stablehlo.case" in jax.jit(partial(solve, sf)).lower(matrix, matrix[0]).as_text()
    for x in (matrix[0], matrix[0] / 4):
        np.testing.assert_allclose(solve(sf, matrix, x), solve(lax, matrix, x))
