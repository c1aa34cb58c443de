"""Fourier transforms in kernels, against XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.comparison import assert_matches_xla, draw_array
from tests.kernels.helpers import in_kernel

pytestmark = pytest.mark.any_jax


@pytest.mark.parametrize("length", [1, 2, 7, 16, 30, 64, 1000])
def test_one_axis(length):
    functions = {
        "fft": jnp.fft.fft,
        "ifft": jnp.fft.ifft,
        "rfft": lambda x: jnp.fft.rfft(x.real),
        # The imaginary parts of the first and the last frequency are not zero, and must be ignored.
        "irfft": lambda x: jnp.fft.irfft(x[:, : length // 2 + 1], length),
    }
    assert_matches_xla(functions, draw_array((1, 3, length), "c8"), unbatched_indices=(0,), ulps=8, scale=length**0.5)


@pytest.mark.parametrize("unbatched_indices", [(), (0,)])
@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_several_axes(dtype, unbatched_indices):
    functions = {
        "fft2": jnp.fft.fft2,
        "ifftn": jnp.fft.ifftn,
        "rfft2": lambda x: jnp.fft.rfft2(x.real),
        "irfft2": jnp.fft.irfft2,
    }
    with jax.enable_x64(dtype == "c16"):
        x = draw_array((2, 3, 20, 9), dtype)
        assert_matches_xla(functions, x, unbatched_indices=unbatched_indices, ulps=8, scale=15)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_element_that_is_not_finite_reaches_every_frequency(value):
    x = np.ones((2, 32), np.float32)
    x[1, 5] = value
    is_finite = np.isfinite(in_kernel(jnp.fft.rfft, (None,))(x))
    assert is_finite[0].all() and not is_finite[1].any()


@pytest.mark.parametrize(
    ("function", "shape", "scale"), [(lambda x: jnp.fft.rfft2(x.real), (11, 26), 17), (jnp.fft.ifft, (67,), 1 / 8)]
)
def test_prime_factors_without_a_butterfly(function, shape, scale):
    """A factor of 11 or 13 takes the DFT matrix, and one of 67 Bluestein's convolution."""
    x = draw_array((1, *shape), "c8")
    assert_matches_xla({"transform": function}, x, unbatched_indices=(0,), ulps=8, scale=scale)
