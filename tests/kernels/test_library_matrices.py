"""The kernels' factorizations against LAPACK's. Each has an unrolled size and a looped one."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import linalg

from stagedflow._compat.primitives import geqrf_p
from stagedflow._compiler.frontend.library.replacements import REPLACEMENTS
from tests.kernels.comparison import assert_matches_xla, draw_array
from tests.kernels.helpers import in_kernel
from tests.kernels.subnormals import run_with_subnormals

pytestmark = pytest.mark.any_jax

BATCH_SIZE = 19
SQUARE_CASES = [((1, 1), "f4"), ((4, 4), "f8"), ((2, 2), "c8"), ((2, 6, 6), "f4"), ((18, 18), "f8"), ((5, 5), "c16")]
RECTANGULAR_CASES = [((2, 5), "f4"), ((7, 3), "f4"), ((0, 2), "f4")]
TOLERANCES = {"ulps": 200, "scale": 1}


@pytest.fixture(autouse=True)
def enable_x64_for_64_bit_dtypes(request):
    dtype = request.node.callspec.params.get("dtype") if hasattr(request.node, "callspec") else None
    with jax.enable_x64(dtype in ("f8", "c16")):
        yield


def draw_diagonally_dominant(shape, dtype):
    """Draw matrices of which each triangle is well conditioned and represents a positive definite matrix."""
    return draw_array((BATCH_SIZE, *shape), dtype) + (4 + shape[-1]) * np.eye(shape[-1], dtype=dtype)


@pytest.mark.parametrize(("shape", "dtype"), SQUARE_CASES)
def test_cholesky_reads_one_triangle_and_returns_nan_on_failure(shape, dtype):
    a = draw_diagonally_dominant(shape, dtype)
    a[1, ..., -1, -1], a[2], a[3, ..., 0, 0] = -1, 0, -0.0
    a[4][..., *np.triu_indices(shape[-1], 1)] = np.nan
    assert_matches_xla({"cholesky": linalg.cholesky_p.bind}, a, **TOLERANCES)


@pytest.mark.parametrize(("shape", "dtype"), SQUARE_CASES + RECTANGULAR_CASES)
def test_lu_selects_the_same_pivots_as_lapack(shape, dtype):
    a = draw_array((BATCH_SIZE, *shape), dtype)
    # Singular matrices, and ties for the pivot.
    a[1], a[2], a[3, ..., 0] = 0, 1, 0
    a[4, ..., 0] = (-1) ** np.arange(shape[-2])
    assert_matches_xla({"lu": linalg.lu}, a, **TOLERANCES)


@pytest.mark.parametrize(("shape", "dtype"), [((2, 2), "c8"), ((5, 5), "f4")])
def test_triangular_solve_with_every_flag_combination(shape, dtype):
    def make_solver(left_side, lower, transpose_a):
        flags = {"left_side": left_side, "lower": lower, "transpose_a": transpose_a}
        flags |= {"conjugate_a": lower, "unit_diagonal": lower == left_side == transpose_a}
        return lambda a, b: linalg.triangular_solve(a, b if left_side else b.T, **flags)

    solvers = {str(flags): make_solver(*flags) for flags in itertools.product([False, True], repeat=3)}
    assert_matches_xla(
        solvers,
        draw_diagonally_dominant(shape, dtype),
        draw_array((BATCH_SIZE, shape[0], 2), dtype, seed=1),
        **TOLERANCES,
    )


def test_numpy_and_scipy_solvers():
    functions = {
        "solve": jnp.linalg.solve,
        "slogdet": lambda a, b: jnp.linalg.slogdet(a),
        "cho_solve": lambda a, b: jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(a), b),
    }
    assert_matches_xla(
        functions, draw_diagonally_dominant((20, 20), "f4"), draw_array((BATCH_SIZE, 20), "f4"), **TOLERANCES
    )


@pytest.mark.parametrize(("shape", "dtype"), SQUARE_CASES[:1] + SQUARE_CASES[2:5] + RECTANGULAR_CASES)
def test_qr_has_the_same_signs(shape, dtype):
    a = draw_array((BATCH_SIZE, *shape), dtype)
    a[1], a[2], a[3, ..., 0] = 0, np.triu(a[2]), 0
    a[4, ..., :1, :1] = -0.0
    functions = {"full": linalg.qr}
    if shape[-2] > shape[-1]:
        functions["thin"] = lambda a: linalg.qr(a, full_matrices=False)
        functions["steps"] = lambda a: (packed := geqrf_p.bind(a), linalg.householder_product(*packed))
    assert_matches_xla(functions, a, **TOLERANCES)


def test_qr_of_huge_and_tiny_entries():
    scales = np.float32([1e30, 1e-30])

    def factor_and_unscale(a, scale):
        q, r = linalg.qr(a)
        return q, r / scale

    assert_matches_xla(
        {"qr": factor_and_unscale}, draw_array((2, 3, 2), "f4") * scales[:, None, None], scales, **TOLERANCES
    )


def assert_qr_is_backward_stable(a, q, r):
    a, q, r = (np.asarray(x, np.complex128) for x in (a, q, r))
    assert (np.linalg.norm(q @ r - a, axis=-2) <= 2e-6 * np.linalg.norm(a, axis=-2)).all()
    np.testing.assert_allclose(q.conj().mT @ q, np.broadcast_to(np.eye(q.shape[-1]), q.shape), atol=2e-6)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_qr_is_backward_stable_on_badly_scaled_and_singular_matrices(dtype):
    a = draw_array((BATCH_SIZE, 5, 5), dtype)
    scales = 10 ** np.random.default_rng(0).uniform(-12, 12, (10, 5)).astype("f4")
    a[:5] *= scales[:5, :, None]
    a[5:10] *= scales[5:, None, :]
    a[10], a[11], a[12, -1], a[13] = a[10] * 3e37, 41, a[12, 0], 1 / (1 + np.add.outer(range(5), range(5)))
    assert_qr_is_backward_stable(a, *in_kernel(linalg.qr)(a))


@pytest.mark.cpu
def test_factorizations_of_rank_one_matrices_handle_subnormal_pivots():
    # Each step leaves only rounding errors, so the trailing matrix shrinks until it is subnormal.
    a = np.ones((64, 10, 10), "f4") * np.geomspace(1e-33, 100, 64, dtype="f4")[:, None, None]
    assert_qr_is_backward_stable(a, *run_with_subnormals(linalg.qr, a))
    packed = run_with_subnormals(linalg.lu, a)[0].astype(float)
    np.testing.assert_allclose((np.tril(packed, -1) + np.eye(10)) @ np.triu(packed), a, rtol=1e-6)


@pytest.mark.parametrize(("shape", "dtype"), [((3, 2), "c8"), ((2, 7, 5), "f8")])
def test_ormqr_skips_reflectors_with_zero_tau_for_every_flag_combination(shape, dtype):
    packed, taus = map(np.array, geqrf_p.bind(draw_array((BATCH_SIZE, *shape), dtype)))
    packed[0, ..., -1, 0], taus[0, ..., 0] = np.nan, 0

    def make_multiplier(left, transpose):
        return lambda a, taus, c: linalg.ormqr(a, taus, c if left else c.mT, left=left, transpose=transpose)

    multipliers = {str(flags): make_multiplier(*flags) for flags in itertools.product([False, True], repeat=2)}
    assert_matches_xla(multipliers, packed, taus, draw_array((BATCH_SIZE, *shape[:-1], 2), dtype, seed=1), **TOLERANCES)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("rhs_shape", "dtype"), [((1, 1), "f4"), ((2, 1), "f4"), ((2, 5, 3), "f4"), ((40, 1), "f8"), ((4, 2), "c8")]
)
def test_tridiagonal_solve_pivots_and_fails_like_lapack(rhs_shape, dtype):
    generator, shape = np.random.default_rng(0), (120, *rhs_shape[:-1])
    lower, diagonal, upper = bands = draw_array((3, *shape), dtype)
    # Zero and tiny diagonals, exactly singular matrices, bad scaling and non-finite elements.
    diagonal[:10], diagonal[10:20] = 0, diagonal[10:20] * 1e-8
    bands[:, 20:60] = generator.integers(-2, 3, (3, 40, *shape[1:]))
    bands[:, 60:70] *= 10 ** generator.uniform(-6, 6, (10, *shape[1:]))
    diagonal[70, ..., 0], diagonal[71, ..., -1] = np.nan, np.nan
    if dtype != "c8":
        diagonal[72, ..., 0], lower[73, ..., -1] = np.inf, -np.inf
    # These two elements are outside the matrix.
    lower[80:, ..., 0], upper[80:, ..., -1] = np.nan, np.nan
    rhs = draw_array((120, *rhs_shape), dtype, seed=1)
    assert_matches_xla({"solve": linalg.tridiagonal_solve}, lower, diagonal, upper, rhs, **TOLERANCES)


@pytest.mark.parametrize("count", [0, 3, 20])
def test_pivots_to_permutation(count):
    pivots = np.random.default_rng(0).integers(0, count + 2, (BATCH_SIZE, 2, count), np.int32)
    assert_matches_xla({"order": lambda pivots: linalg.lu_pivots_to_permutation(pivots, count + 2)}, pivots)


def test_unsupported_parameters_raise():
    with pytest.raises(NotImplementedError, match="pivoting"):
        REPLACEMENTS[linalg.qr_p](jnp.eye(2), pivoting=True, full_matrices=True, use_magma=None)
    with pytest.raises(NotImplementedError, match="perturb_singular"):
        REPLACEMENTS[linalg.tridiagonal_solve_p](*jnp.ones((3, 2)), jnp.ones((2, 1)), perturb_singular=True)
    with pytest.raises(NotImplementedError, match="float16"):
        REPLACEMENTS[linalg.cholesky_p](jnp.eye(2, dtype=np.float16))


def test_code_size_is_independent_of_the_matrix_size():
    for primitive in (linalg.cholesky_p, linalg.lu_p, geqrf_p):
        texts = [str(jax.make_jaxpr(REPLACEMENTS[primitive])(np.eye(n, dtype="f4"))) for n in (8, 32)]
        assert texts[0].count(" = ") == texts[1].count(" = ")
