import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagedflow as sf
from stagedflow._ir.region import is_plain_mode
from stagedflow._programs.compare import compute_difference
from stagedflow._rules import installed


def test_differences_are_ranked_by_path():
    def simulate(x, key, *, f):
        total = jax.lax.fori_loop(0, f, lambda _, v: v + x, jnp.zeros(2))
        return {"total": total, "key": key, "label": "text", "parts": [(), total + installed.is_enabled()]}

    comparison = sf.compare(simulate, np.ones(2), jax.random.key(0), f=4)
    assert next(iter(comparison.differences.items())) == ("result['parts'][1]", sf.ArrayDifference(0.25, 1))
    assert comparison.differences["result['total']"].absolute == comparison.differences["result['key']"].absolute == 0
    assert "result['parts'][1]: 1 (0.25 relative)" in str(comparison) and "total" not in str(comparison)
    assert not installed.is_enabled()


def test_reference_is_plain_jax_after_install(installed):
    square = lambda x: jnp.sort(x @ x)[0, 0] if is_plain_mode() else x[0, 0] * 64
    comparison = sf.compare(square, jnp.ones((64, 64)))
    assert comparison.jax.temporary_bytes > comparison.stagedflow.temporary_bytes
    assert "the results are equal" in str(comparison)


@pytest.mark.parametrize(
    ("expected", "actual", "relative", "absolute"),
    [
        (np.float32([np.nan, np.inf, 2]), np.float32([np.nan, np.inf, 3]), 0.5, 1),
        (np.float32([1]), np.float32([np.nan]), math.inf, math.inf),
        (np.float32([np.inf]), np.float32([-np.inf]), math.inf, math.inf),
        (np.float32(0), np.float32(1), math.inf, 1),
        (np.uint8([2]), np.uint8([3]), 0.5, 1),
        (np.int64([2**60]), np.int64([2**60 + 1]), 2**-60, 1),
        (np.array([True]), np.array([False]), 1, 1),
        (np.complex64([2j]), np.complex64([1 + 2j]), 0.5, 1),
        (np.array([2], jnp.bfloat16), np.array([3], jnp.bfloat16), 0.5, 1),
        (np.zeros((0, 2)), np.zeros((0, 2)), 0, 0),
        (np.zeros(2, jax.dtypes.float0), np.zeros(2, jax.dtypes.float0), 0, 0),
    ],
)
def test_difference_of_special_values(expected, actual, relative, absolute):
    assert compute_difference(expected, actual) == sf.ArrayDifference(relative, absolute)


def test_errors_name_the_cause():
    with pytest.raises(TypeError, match="is a ShapeDtypeStruct"):
        sf.compare(jnp.sin, jax.ShapeDtypeStruct((), "f4"))
    with pytest.raises(ValueError, match="on plain JAX, but"):
        sf.compare(lambda x: [x] * (1 + is_plain_mode()), np.float32(1))
    halve = lambda x: sf.while_loop(lambda v: v > 1, lambda v: v / 2, x)
    with sf.disable_passes("kernels"), pytest.raises(ValueError, match="not on plain JAX"):
        sf.compare(jax.grad(halve), np.float32(5))
