"""The assertions of `TestCase` pass and fail when they should."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagedflow as sf
from stagedflow import testing

case = testing.TestCase()
X = np.array([1, np.nan, np.inf], np.float32)


def test_close_trees_pass():
    key = jax.random.key(0)
    case.assertTreesClose({"b": X * (1 + 1e-6), 7: ("on", key)}, {7: ("on", key), "b": X})
    case.assertTreesClose(jnp.bfloat16(1.01), jnp.bfloat16(1))
    case.assertTreesClose(101, 100, atol=1)
    case.assertTreesEqual(np.float16(1), 1, check_dtypes=False)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ({"w": [X * 1.01]}, {"w": [X]}, r"tree\['w'\]\[0\]: 1 of 3 values differ; at \[0\]"),
        (X[::-1], X, "2 of 3 values differ"),
        (2**30 + 1, 2**30, "1 of 1 values differ"),
        (1 + 1j, 1 - 1j, "1 of 1 values differ"),
        (jax.random.key(1), jax.random.key(0), "values differ"),
        ([X[:1]], [X], r"tree\[0\]: float32\[3\] \(expected\) but float32\[1\] \(actual\)"),
        (np.float16(1), np.float32(1), "float32.*float16"),
        ({"a": 1}, {"b": 1}, r"missing keys \['b'\]; extra keys \['a'\]"),
        ([1], (1, 2), "tuple of length 2.*list of length 1"),
        ("on", "off", "'off'.*'on'"),
    ],
)
def test_trees_that_differ_fail_by_path(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        case.assertTreesClose(actual, expected)


def test_equal_allows_no_rounding():
    with pytest.raises(AssertionError, match="differ"):
        case.assertTreesEqual(np.float32(1 + 1e-6), np.float32(1))


def test_tolerance_depends_on_dtype_and_platform():
    by_dtype = [testing.tolerance(dtype, "cpu") for dtype in (np.int32, np.float64, np.float32, jnp.bfloat16)]
    assert by_dtype == sorted(set(by_dtype))
    assert testing.tolerance(np.float32, "tpu") > testing.tolerance(np.complex64, "cpu")


def test_compiles_are_counted():
    f = jax.jit(lambda x: x + 1)
    with pytest.raises(AssertionError, match="expected 0 compilations, but there were 1"), case.assertCompiles(0):
        f(X)
    with case.assertCompiles(0):
        f(X)


def test_traces_are_counted():
    f = lambda x: x + 1
    with pytest.raises(AssertionError, match="at most 1 traces, but there were 2"), case.assertTraces(at_most=1):
        sf.stage(f, X), sf.stage(f, 1)
    with case.assertTraces(0):
        sf.stage(f, X)
    with pytest.raises(TypeError, match="either"), case.assertTraces():
        pass
