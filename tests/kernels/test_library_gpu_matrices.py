"""The GPU's form of the operations for which a CPU kernel calls LAPACK."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from stagedflow._compat import jaxprs
from stagedflow._compiler.errors import UnsupportedError
from stagedflow._compiler.frontend.library import jacobi
from stagedflow._compiler.kernel import create_program
from tests.kernels.comparison import assert_matches_xla, draw_array
from tests.kernels.helpers import in_kernel

pytestmark = pytest.mark.any_jax


def create_hard_matrices(shape, dtype):
    """Random, graded, of rank one, with repeated values, diagonal, zero, and with squares that are out of range."""
    random, info = draw_array(shape, dtype), np.finfo(dtype)
    basis = np.linalg.svd(random)[0]
    repeated = (basis * (np.arange(shape[0]) % 2)) @ basis.conj().T @ np.eye(*shape)
    graded, rank_one = random * np.logspace(0, -12, shape[1]), np.outer(random[:, 0], random[0])
    scaled = [random * factor for factor in (0, info.max / 100, info.tiny / info.eps)]
    return np.stack([random, graded, rank_one, np.ones(shape), repeated, np.eye(*shape), *scaled]).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "form", "lower"),
    [((5, 9), "f4", "blocks", True), ((3, 2), "f8", "threads", False), ((6, 5), "c8", "threads", False)],
)
def test_eigenvalues_and_singular_values(use_gpu_form, shape, dtype, form, lower):
    def compute_values(a):
        return lax.linalg.eigh(a[:size, :size], lower=lower, symmetrize_input=False)[1], jnp.linalg.svd(a)[1]

    use_gpu_form(form, is_reversed=lower)
    matrices, size = create_hard_matrices(shape, dtype), min(shape)
    not_finite = matrices[:2].copy()
    not_finite[:, 1, 1] = np.nan, np.inf
    with jax.enable_x64(dtype == "f8"):
        results = jax.device_get(in_kernel(compute_values)(np.concatenate([not_finite, matrices])))
    exact = matrices.astype(np.complex128)
    references = np.linalg.eigvalsh(exact[:, :size, :size], "UL"[lower]), np.linalg.svd(exact, compute_uv=False)
    for actual, expected in zip(results, references, strict=True):
        assert np.isnan(actual[:2]).all()
        tolerance = 10 * np.finfo(dtype).eps * abs(expected).max(1, keepdims=True)
        assert (abs(actual[2:] - expected) <= tolerance).all()


def test_values_that_have_not_converged_are_nan(use_gpu_form, monkeypatch):
    monkeypatch.setattr(jacobi, "_MAX_SWEEPS", 1)
    use_gpu_form("threads")
    matrices = np.stack([np.eye(5, dtype=np.float32), draw_array((5, 5), "f4")])
    np.testing.assert_array_equal(in_kernel(jnp.linalg.eigvalsh, (None,))(matrices), [[1] * 5, [np.nan] * 5])


def test_factorizations_above_the_limit_of_the_cpu_loops(use_gpu_form):
    functions = {
        "cholesky": jnp.linalg.cholesky,
        "lu": lax.linalg.lu,
        "qr": jnp.linalg.qr,
        "solve": lambda a: lax.linalg.triangular_solve(a, a[:, :2], left_side=True, lower=True),
    }
    use_gpu_form("blocks")
    a = draw_array((33, 33), "f4") / 8
    definite = a @ a.T / 8 + np.eye(33, dtype=np.float32)
    assert_matches_xla(functions, np.stack([definite, -definite]), ulps=20, scale=1)


@pytest.mark.parametrize(
    ("function", "size", "message"),
    [
        (jnp.linalg.eigh, 1, "cannot match cuSOLVER's signs"),
        (lambda a: jnp.linalg.svd(a)[2], 1, "cannot match cuSOLVER's signs"),
        (partial(lax.linalg.svd, compute_uv=False, algorithm=lax.linalg.SvdAlgorithm.QR), 2, "with algorithm="),
        (jnp.linalg.eigvalsh, 0, "of an empty array"),
        (jnp.linalg.eigvalsh, 129, "the limit is 16384 entries"),
        (jnp.linalg.cholesky, 129, "the limit is 16384 entries"),
    ],
)
def test_unsupported_operations(function, size, message):
    aval = jax.core.ShapedArray((size, size), np.float32)
    jaxpr = jaxprs.trace_closed(lambda a: jax.tree.leaves(function(a)), [aval])
    with pytest.raises(UnsupportedError, match=message):
        create_program(jaxpr, is_for_gpu=True)
