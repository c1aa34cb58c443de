"""What is done for a loop that has an operation which no kernel holds."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse

import stagedflow as sf
from benchmarks.regret import force_kernels
from tests.kernels.comparison import draw_array
from tests.kernels.helpers import assert_same
from tests.kernels.programs import assert_matches_lax
from tests.reports import get_applied_passes

pytestmark = pytest.mark.cpu


def compute_spectral_radius(x):
    return abs(jnp.linalg.eigvals(x[:3, :3])).max()


def test_the_parts_around_an_unsupported_operation_are_kernels():
    def iterate(flow, x):
        def step(x, _):
            x = jnp.sin(jnp.sort(x, 1)) + x[::-1] / 2
            radius = compute_spectral_radius(x)
            return jnp.cos(jnp.sort(x * radius, 0)), radius

        return flow.scan(step, x, length=3)

    assert_matches_lax(iterate, draw_array((64, 16), "f4"), rtol=1e-3, min_kernel_count=2)


@pytest.mark.parametrize("numbers", [("NCHW", "OIHW", "NCHW"), ("CWHN", "IHWO", "WNHC")])
def test_a_convolution_in_a_loop_of_xla_has_its_channels_last(numbers):
    def iterate(flow, x, weights):
        def step(x, _):
            y = lax.conv_general_dilated(x, weights, (1, 2), [(1, 0), (2, 1)], dimension_numbers=numbers)
            return x + y.mean(), y

        return flow.scan(step, x, length=3)

    args = draw_array((3, 4, 5, 6), "f4"), draw_array((3, 4, 2, 3) if numbers[0] == "NCHW" else (3, 2, 3, 4), "f4")
    with sf.disable_passes("kernels", "hoist_per_step", "sink_outputs"):
        assert "convolution_layouts" in get_applied_passes(partial(iterate, sf), *args)
        assert_same(jax.jit(partial(iterate, sf))(*args), jax.jit(partial(iterate, lax))(*args), 1e-5)


def test_a_sparse_product_is_part_of_a_kernel():
    dense = draw_array((40, 40), "f4")
    matrix = sparse.BCOO.fromdense(np.where(dense > 1, dense, 0))

    def iterate(flow, matrix, x):
        def step(_, x):
            x = matrix @ x + x @ matrix
            return jnp.sort(x / jnp.linalg.norm(x))

        return flow.fori_loop(0, 50, step, x)

    with force_kernels():
        assert_matches_lax(iterate, matrix, np.ones(40, "f4"), rtol=1e-4)
