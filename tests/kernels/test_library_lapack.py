"""The operations for which CPU kernels call LAPACK, against XLA's."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stagedflow as sf
from stagedflow._compiler.errors import UnsupportedError
from tests.kernels.comparison import assert_matches_xla, draw_array
from tests.kernels.helpers import in_kernel

pytestmark = [pytest.mark.any_jax, pytest.mark.skipif(jax.default_backend() != "cpu", reason="LAPACK is the CPU's")]


def create_hard_matrices(shape, dtype):
    """Random, ill-conditioned, of rank one, with repeated singular values, and zero."""
    random = draw_array(shape, dtype)
    graded = random * np.logspace(0, -8, shape[1]).astype(dtype)
    return np.stack([random, graded, np.outer(random[:, 0], random[0]), np.eye(*shape, dtype=dtype), 0 * random])


def reconstruct_from_eigh(a, lower):
    vectors, values = lax.linalg.eigh(a, lower=lower, symmetrize_input=False)
    return values, (vectors * values) @ vectors.conj().T, vectors @ vectors.conj().T


def reconstruct_from_svd(a, full_matrices):
    u, s, vt = jnp.linalg.svd(a, full_matrices)
    return s, (u[:, : len(s)] * s) @ vt[: len(s)], u.conj().T @ u, vt @ vt.conj().T


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_decompositions_have_the_signs_and_order_of_xla(dtype):
    functions = {
        "eigh": lambda a: jnp.linalg.eigh(a[:, :5]),
        "wide svd": partial(jnp.linalg.svd, full_matrices=False),
        "tall svd": lambda a: jnp.linalg.svd(a.T),
        "singular values": jnp.linalg.svdvals,
        "one element": lambda a: jnp.linalg.eigh(a[:1, :1]),
    }
    with jax.enable_x64(dtype in ("f8", "c16")):
        assert_matches_xla(functions, draw_array((4, 5, 7), dtype), width=1, ulps=300, scale=1)


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_decompositions_of_hard_matrices(dtype):
    functions = {
        **{f"eigh {lower}": partial(reconstruct_from_eigh, lower=lower) for lower in (True, False)},
        "full svd": lambda a: reconstruct_from_svd(a[:, :7], True),
        "reduced svd": lambda a: reconstruct_from_svd(a[:7], False),
    }
    matrices = create_hard_matrices((30, 30), dtype)
    matrices = np.concatenate([matrices, np.full_like(matrices[:1], np.nan)])
    with jax.enable_x64(dtype == "c16"):
        assert_matches_xla(functions, matrices, width=1, ulps=100, scale=30)


def test_svd_of_a_matrix_that_is_not_finite_is_nan():
    matrices = np.ones((2, 3, 3), np.float32)
    matrices[:, 0, 0] = np.nan, np.inf
    assert all(np.isnan(y).all() for y in in_kernel(jnp.linalg.svd, width=1)(matrices))


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_large_factorizations(dtype):
    functions = {
        "lu": lax.linalg.lu,
        "wide lu": lambda a: lax.linalg.lu(a[:35]),
        "qr": jnp.linalg.qr,
        "complete qr": lambda a: jnp.linalg.qr(a[:, :5], "complete"),
        "wide qr": lambda a: jnp.linalg.qr(a[:35]),
    }
    with jax.enable_x64(dtype == "c16"):
        assert_matches_xla(
            functions, np.delete(create_hard_matrices((40, 40), dtype), 2, 0), width=1, ulps=300, scale=10
        )


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_large_cholesky_and_triangular_solves(dtype):
    def solve(a, left_side, lower, transpose_a, conjugate_a):
        options = dict(left_side=left_side, lower=lower, transpose_a=transpose_a, conjugate_a=conjugate_a)
        return lax.linalg.triangular_solve(a, a[:, :3] if left_side else a[:3], unit_diagonal=lower, **options)

    functions = {
        str(flags): lambda a, flags=flags: solve(a, *flags) for flags in itertools.product([False, True], repeat=4)
    }
    a = draw_array((40, 40), dtype) / 8
    definite = a @ a.conj().T / 8 + np.eye(40, dtype=dtype)
    with jax.enable_x64(dtype == "c16"):
        matrices = np.stack([definite, -definite])
        assert_matches_xla(functions | {"cholesky": jnp.linalg.cholesky}, matrices, width=1, ulps=20, scale=1)


def test_a_batch_of_loops_with_a_decomposition_is_one_kernel():
    def iterate(flow, a):
        def step(a, _):
            values, vectors = jnp.linalg.eigh(a)
            for _ in range(30):
                values = jnp.sin(values) + 0.1 * values
            return (vectors * values) @ vectors.T, values

        return flow.scan(step, a, length=20)

    matrices = draw_array((16, 3, 3), "f4")
    compiled = jax.jit(jax.vmap(partial(iterate, sf))).lower(matrices).compile()
    assert " while(" not in compiled.as_text()
    for actual, expected in zip(compiled(matrices), jax.vmap(partial(iterate, lax))(matrices), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_a_matrix_above_the_limit_is_unsupported():
    with pytest.raises(UnsupportedError, match="the limit is"):
        in_kernel(jnp.linalg.cholesky, width=1)(np.ones((1, 257, 257), np.float32))
