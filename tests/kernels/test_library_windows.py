"""Convolutions and window reductions in kernels, against XLA's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.kernels.comparison import assert_matches_xla, draw_array

pytestmark = pytest.mark.any_jax


@pytest.mark.parametrize("unbatched_indices", [(), (0, 1)])
def test_convolutions(unbatched_indices):
    def convolve_dilated(x, w):
        x, w = x.reshape(2, 9, 2), w.reshape(2, 2, 3)
        return lax.conv_general_dilated(x, w, (2,), [(-1, 3)], (2,), (3,), ("NWC", "WIO", "WNC"))

    functions = {
        "1d": lambda x, w: jnp.convolve(x.ravel(), w[0], "same"),
        "2d": jax.scipy.signal.convolve2d,
        "general": convolve_dilated,
        "gradient": jax.grad(lambda x, w: (jnp.convolve(x[0], w[0]) ** 2).sum()),
    }
    assert_matches_xla(
        functions,
        draw_array((5, 4, 9), "f4"),
        draw_array((5, 3, 4), "f4"),
        unbatched_indices=unbatched_indices,
        ulps=50,
        scale=1,
    )


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_reductions_over_windows(dtype):
    low, high = (-np.inf, np.inf) if dtype == "f4" else (-(2**31), 2**31 - 1)
    functions = {
        "sum": lambda x: lax.reduce_window(x, x.dtype.type(0), lax.add, (2, 3), (1, 2), "SAME"),
        "max": lambda x: lax.reduce_window(x, x.dtype.type(low), lax.max, (2, 2), (2, 1), [(2, 0), (0, 1)], (2, 1)),
        "min": lambda x: lax.reduce_window(x, x.dtype.type(high), lax.min, (1, 3), (1, 1), "SAME", None, (1, 2)),
    }
    assert_matches_xla(functions, draw_array((5, 4, 9), dtype), ulps=4, scale=1)


def convolve_with_gradients(x, w, **options):
    convolve = lambda x, w: lax.conv_general_dilated(x, w, **options)
    y, pullback = jax.vjp(convolve, x, w)
    return y, pullback(y)


@pytest.mark.parametrize("unbatched_indices", [(1,), (0, 1)])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 9, 20), (10, 9, 3), dict(window_strides=(1,), padding="SAME")),
        (
            (2, 7, 8, 3),
            (3, 2, 3, 16),
            dict(window_strides=(2, 1), padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")),
        ),
        ((1, 6, 11), (9, 2, 4), dict(window_strides=(2,), padding=[(2, -1)], lhs_dilation=(2,), feature_group_count=3)),
        ((4, 2, 12), (6, 2, 3), dict(window_strides=(1,), padding="VALID", rhs_dilation=(2,), batch_group_count=2)),
        ((1, 1, 90), (1, 1, 40), dict(window_strides=(1,), padding="VALID")),
    ],
    ids=["channels first", "channels last", "feature groups", "batch groups", "long window"],
)
def test_convolutions_of_many_features(x_shape, w_shape, options, unbatched_indices):
    functions = {"convolution": partial(convolve_with_gradients, **options)}
    x, w = draw_array((3, *x_shape), "f4"), draw_array((3, *w_shape), "f4", seed=1)
    with jax.default_matmul_precision("highest"):
        assert_matches_xla(functions, x, w, unbatched_indices=unbatched_indices, ulps=50, scale=100)


@pytest.mark.parametrize("unbatched_indices", [(), (0,)])
def test_reductions_over_large_windows(unbatched_indices):
    functions = {
        "sum": lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 12), (1, 2), "SAME"),
        "max": lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 17), (2, 1), "VALID", (1, 2), (2, 1)),
    }
    assert_matches_xla(functions, draw_array((3, 6, 30), "f4"), unbatched_indices=unbatched_indices, ulps=8, scale=8)
