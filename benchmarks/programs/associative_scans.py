"""Linear recurrences, as associative scans."""

from functools import partial

import jax.numpy as jnp

from benchmarks.programs import draw_normal, make_gradient_program


def affine_recurrence(shape, multiply, flow):
    def compose(first, second):
        return multiply(second[0], first[0]), multiply(second[0], first[1]) + second[1]

    def compute_loss(inputs, gains):
        return jnp.mean(flow.associative_scan(compose, (gains, inputs))[1] ** 2)

    return compute_loss, (draw_normal(1, *shape), draw_normal(0, *shape, scale=0.3))


PROGRAMS = {
    "scalar": partial(affine_recurrence, (100_000,), jnp.multiply),
    "diagonal gradient": make_gradient_program(partial(affine_recurrence, (4096, 256), jnp.multiply)),
    "matrices gradient": make_gradient_program(partial(affine_recurrence, (5000, 4, 4), jnp.matmul)),
}
