"""Arithmetic on rolled, padded and concatenated arrays, which a kernel computes box by box."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from stagedflow._compiler.tensor import stencils
from tests.kernels.comparison import assert_matches_xla, draw_array
from tests.kernels.helpers import assert_same, create_kernel, in_kernel

pytestmark = pytest.mark.any_jax


def create_random_stencil(seed):
    def stencil(*arrays):
        rng = random.Random(seed)

        def shift(x):
            axis, offset = rng.randrange(x.ndim), rng.choice([-2, -1, 1, 2])
            padding = [(offset, -offset, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
            slice_axis = lambda y, *bounds: lax.slice_in_dim(y, *bounds, axis=axis)
            variants = [
                lambda: jnp.roll(x, offset, axis),
                lambda: lax.pad(x, rng.choice(arrays).max(), padding),
                lambda: slice_axis(
                    jnp.pad(x, [(2 * (i == axis),) * 2 for i in range(x.ndim)]), 2 + offset, 2 + offset + x.shape[axis]
                ),
                lambda: jnp.concatenate([slice_axis(x, offset, None), slice_axis(rng.choice(arrays), 0, offset)], axis),
            ]
            return rng.choice(variants)()

        def build_term(depth):
            if not depth:
                x = shift(rng.choice(arrays))
                return shift(x) if rng.random() < 0.3 else x
            a, b = build_term(depth - 1), build_term(rng.randrange(depth))
            variants = [lambda: a + b, lambda: a * 2 - b, lambda: jnp.where(a < b, a, 3), lambda: shift(a - b) + b]
            return rng.choice(variants)()

        return build_term(2)

    return stencil


@pytest.mark.parametrize(
    ("shape", "unbatched_indices"), [((40,), ()), ((7, 19), (0,)), ((7, 19), (0, 1)), ((3, 4, 9), (0, 1))]
)
def test_random_stencils(monkeypatch, shape, unbatched_indices):
    monkeypatch.setattr(stencils, "_MIN_BOX_ELEMENTS", 1)
    arrays = [draw_array((5, *shape), "i4", seed) for seed in (0, 1)]
    functions = {
        str(seed): create_random_stencil(seed + len(shape) * 10 + len(unbatched_indices) * 100) for seed in range(3)
    }
    functions["in a loop"] = lambda a, b: lax.fori_loop(0, 3, lambda _, x: x + jnp.roll(x, 1, 0) - jnp.roll(x, 2, 0), a)
    assert_matches_xla(functions, *arrays, unbatched_indices=unbatched_indices)


def test_a_large_laplacian_copies_no_roll():
    laplacian = lambda u: sum(jnp.roll(u, offset, axis) for offset in (1, -1) for axis in (0, 1)) - 4 * u
    names = [op.name for op in create_kernel(laplacian, [draw_array((64, 64), "f4")], None)[0].program.ops]
    assert names.count("assemble") == 1 and "concatenate" not in names


def test_a_padding_whose_borders_are_filled_separately():
    def pad_twice(x):
        padded = lax.pad(x, np.int32(7), [(2, 0, 0), (1, 3, 0)])
        return padded, padded[2:, 1:-3] + padded[:-2, 4:]

    x = np.arange(40 * 50, dtype=np.int32).reshape(40, 50)
    assert_same(in_kernel(pad_twice, None)(x), pad_twice(x))
