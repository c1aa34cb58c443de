"""Sorts, searches and cumulative operations in kernels, against XLA's."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.kernels.comparison import assert_matches_xla, draw_array
from tests.kernels.helpers import in_kernel

pytestmark = pytest.mark.any_jax

BATCH_SIZE = 37
SPECIAL_VALUES = [0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, -1, 2]
# A shape, an axis and a dtype for each algorithm.
CASES = [
    ((1,), 0, "f4"),
    ((5,), 0, "f2"),
    ((12,), 0, "f4"),
    ((2, 3), 1, "i2"),
    ((37, 2), 0, "f4"),
    ((70,), 0, "u4"),
]


def draw_with_ties(shape, dtype):
    if np.dtype(dtype).kind != "f":
        return draw_array((BATCH_SIZE, *shape), dtype)
    x = np.random.default_rng(0).choice(SPECIAL_VALUES, (BATCH_SIZE, *shape)).astype(dtype)
    x[::2] = np.nan_to_num(x[::2], nan=2)
    return x


@pytest.mark.parametrize(("shape", "axis", "dtype"), [*CASES, ((6,), 0, "?")])
def test_sorts_and_searches_treat_ties_zeros_and_nans_as_lax_does(shape, axis, dtype):
    functions = {
        "sort": lambda x, other: lax.sort(x, axis),
        "two keys": lambda x, other: lax.sort((other, x, lax.broadcasted_iota("i4", shape, axis)), axis, num_keys=2),
        "top_k, small k": lambda x, other: lax.top_k(x, min(3, shape[axis]), axis=axis),
        "top_k, large k": lambda x, other: lax.top_k(x, shape[axis] - 1, axis=axis),
        "argmax and argmin": lambda x, other: (jnp.argmax(x, axis), jnp.argmin(x, axis)),
    }
    assert_matches_xla(functions, draw_with_ties(shape, dtype), draw_array((BATCH_SIZE, *shape), "?"))


def test_complex_numbers_sort_lexicographically():
    parts = draw_with_ties((9, 2), "f4")
    assert_matches_xla({"argsort": jnp.argsort}, parts.view("c8")[..., 0])


@pytest.mark.parametrize("n", [2, 3, 15, 16, 17])
def test_a_sorting_network_sorts_every_input(n):
    # A network that sorts all sequences of zeros and ones sorts everything.
    bits = (np.arange(2**n)[:, None] >> np.arange(n) & 1).astype(np.int8)
    np.testing.assert_array_equal(in_kernel(jnp.sort)(bits), np.sort(bits))


@pytest.mark.parametrize(("shape", "axis", "dtype"), [*CASES[1:], ((3,), 0, "c8")])
def test_cumulative_operations(shape, axis, dtype):
    names = ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"][: {"f": 5, "c": 2}.get(np.dtype(dtype).kind, 4)]
    functions = {
        name: lambda x, name=name, reverse=reverse: getattr(lax, name)(x, axis, reverse)
        for name, reverse in zip(names, itertools.cycle([shape[0] % 2 == 0, shape[0] % 2 == 1]), strict=False)
    }
    x = draw_array((BATCH_SIZE, *shape), dtype)
    if np.dtype(dtype).kind == "f":
        x[:8] = draw_with_ties(shape, dtype)[1:16:2]
    assert_matches_xla(functions, x, ulps=16, scale=1)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_16_bit_cumulative_operations_round_once(dtype):
    x = (1 + draw_array((2, 1000), "f4") / 50).astype(dtype)
    results = in_kernel(lambda x: (lax.cumsum(x), lax.cumprod(x), lax.cumlogsumexp(x)))(x)
    for result, operator in zip(results, [np.add, np.multiply, np.logaddexp], strict=True):
        expected = operator.accumulate(x.astype(float), axis=1)
        np.testing.assert_allclose(np.asarray(result, float), expected, rtol=0.51 * float(jnp.finfo(dtype).eps))


def test_a_long_sum_stays_accurate():
    x = np.full((2, 20_000), 0.1, np.float32)
    np.testing.assert_allclose(in_kernel(jnp.cumsum)(x), np.cumsum(x, 1, np.float64), rtol=1e-6)


@pytest.mark.parametrize("unbatched_indices", [(), (0,)])
@pytest.mark.parametrize("length", [257, 512, 1001])
def test_long_sorts_are_stable(length, unbatched_indices):
    functions = {
        "argsort": jnp.argsort,
        "two keys": lambda x: lax.sort((x[0], x[1], jnp.arange(length)), num_keys=2),
        "top_k": lambda x: lax.top_k(x, 40),
    }
    x = np.round(draw_array((3, 2, length), "f4"))
    x[:, :, ::50] = np.nan
    assert_matches_xla(functions, x, unbatched_indices=unbatched_indices)
