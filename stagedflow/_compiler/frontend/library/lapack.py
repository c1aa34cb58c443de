"""Linear algebra by calls of SciPy's LAPACK, for CPU kernels.

It serves large matrices, and the decompositions whose signs only LAPACK's algorithm defines. LAPACK's matrices are
column-major, so each one that it reads or writes is the transpose of an array here.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from stagedflow._compiler.frontend.library.custom_operations import bind_operation
from stagedflow._compiler.frontend.library.loops import map_over_batch_axes, select_broadcast
from stagedflow._compiler.frontend.library.matrices import (
    check_decomposition_options,
    check_dtype,
    conj,
    get_nan,
    is_complex,
)
from stagedflow._compiler.tensor.operations import LAPACK_CALL
from stagedflow._cost.lapack import count_lapack_work
from stagedflow._ir.values import undefined_p

_PREFIXES = {np.dtype(dtype): prefix for dtype, prefix in zip(("f4", "f8", "c8", "c16"), "sdcz", strict=True)}
# The columns of workspace with which LAPACK uses its blocked algorithms.
_BLOCK_SIZE = 64
# Above this, the call takes so long that a kernel around it gains nothing.
MAX_LAPACK_ENTRIES = 256 * 256


def _allocate(dtype: np.dtype | type, *shape: int) -> jax.Array:
    return undefined_p.bind(aval=ShapedArray(shape, np.dtype(dtype)))


def _call(
    routine: str, primitive: str, a: jax.Array, *args: str | int | jax.Array, inputs: Sequence[int] = ()
) -> list[jax.Array]:
    """Call `routine` for the type of the matrix `a`. Return the final values of the arrays in `args`.

    The routine only reads the arrays whose indices in `args` are `inputs`. `primitive` names its cost.
    """
    check_dtype(a)
    arrays = {i: x for i, x in enumerate(args) if isinstance(x, jax.Array)}
    if not all(x.size for x in arrays.values()) or a.size > MAX_LAPACK_ENTRIES:
        raise NotImplementedError(f"{primitive} of shape {a.shape}; the limit is 1 to {MAX_LAPACK_ENTRIES} entries")

    def encode(x: str | int | jax.Array) -> jax.Array:
        if isinstance(x, str | int):
            return lax.full((1,), ord(x), np.uint8) if isinstance(x, str) else lax.full((1,), x, np.int32)
        return jnp.stack([lax.real(x), lax.imag(x)], -1) if is_complex(x) else x

    operands = list(map(encode, args))
    written = [i for i in arrays if i not in inputs]
    results = bind_operation(
        LAPACK_CALL,
        operands,
        [ShapedArray(operands[i].shape, operands[i].dtype) for i in written],
        routine=tuple((_PREFIXES[a.dtype] + routine).encode()),
        written=tuple(written),
        work=count_lapack_work(primitive, a.shape, a.dtype),
    )
    pairs = zip(written, results, strict=True)
    return [lax.complex(y[..., 0], y[..., 1]) if is_complex(arrays[i]) else y for i, y in pairs]


def _replace_failure(info: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    return [select_broadcast(info[0] == 0, x, get_nan(x)) for x in arrays]


def cholesky(a: jax.Array) -> jax.Array:
    # The upper factor of the transpose is the transpose of the lower factor.
    factor, info = _call("potrf", "cholesky", a, "U", len(a), a, len(a), _allocate(np.int32, 1))
    return _replace_failure(info, factor)[0]


def triangular_solve(
    a: jax.Array, b: jax.Array, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> jax.Array:
    """Solve the transposed problem, which is on the other side and has the other triangle."""
    a, (row_count, column_count) = conj(a) if conjugate_a else a, b.shape
    options = "LR"[left_side], "LU"[lower], "NT"[transpose_a], "NU"[unit_diagonal]
    args = column_count, row_count, lax.full((1,), 1, a.dtype), a, len(a), b, column_count
    return _call("trsm", "triangular_solve", b, *options, *args, inputs=(6, 7))[0]


def factor_lu(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    (m, n), info = a.shape, _allocate(np.int32, 1)
    factors, pivots, _ = _call("getrf", "lu", a, m, n, a.T, m, _allocate(np.int32, min(m, n)), info)
    return factors.T, pivots - 1


def geqrf(a: jax.Array) -> list[jax.Array]:
    (m, n), info = a.shape, _allocate(np.int32, 1)
    work, taus = _allocate(a.dtype, _BLOCK_SIZE * n), _allocate(a.dtype, min(m, n))
    packed, taus, *_ = _call("geqrf", "geqrf", a, m, n, a.T, m, taus, work, work.size, info)
    return [packed.T, taus]


def multiply_reflectors(reflectors: jax.Array, taus: jax.Array, width: int) -> jax.Array:
    """Return the first `width` columns of the product of the reflections."""
    m, n = reflectors.shape
    a = lax.pad(reflectors, reflectors.dtype.type(0), [(0, 0, 0), (0, width - n, 0)])
    work, routine = _allocate(a.dtype, _BLOCK_SIZE * width), "ungqr" if is_complex(a) else "orgqr"
    args = m, width, len(taus), a.T, m, taus, work, work.size, _allocate(np.int32, 1)
    return _call(routine, "householder_product", a, *args, inputs=(5,))[0].T


@map_over_batch_axes(2)
def eigh(
    a: jax.Array, *, lower: bool, sort_eigenvalues: bool, subset_by_index: tuple[int, int] | None, algorithm: object
) -> list[jax.Array]:
    check_dtype(a)
    n, real_dtype = len(a), np.finfo(a.dtype).dtype
    check_decomposition_options("eigh", algorithm, subset_by_index, n)
    # The sizes of the workspaces select LAPACK's algorithm, so they are jaxlib's.
    workspaces = [_allocate(a.dtype, 1 + 6 * n + 2 * n * n), _allocate(np.int32, 3 + 5 * n)]
    if is_complex(a):
        workspaces[:1] = _allocate(a.dtype, (n + 1) ** 2), _allocate(real_dtype, 1 + 5 * n + 2 * n * n)
    args = "V", "UL"[lower], n, a.T, n, _allocate(real_dtype, n), *(x for work in workspaces for x in (work, work.size))
    vectors, values, *_, info = _call("heevd" if is_complex(a) else "syevd", "eigh", a, *args, _allocate(np.int32, 1))
    return _replace_failure(info, vectors.T, values)


@map_over_batch_axes(2)
def svd(
    a: jax.Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: tuple[int, int] | None, algorithm: object
) -> list[jax.Array]:
    from scipy.linalg import get_lapack_funcs  # it takes long to import

    check_dtype(a)
    (m, n), rank, real_dtype = a.shape, min(a.shape), np.finfo(a.dtype).dtype
    check_decomposition_options("svd", algorithm, subset_by_index, rank)
    if not rank:
        raise NotImplementedError("svd of an empty matrix")
    optimal_size = get_lapack_funcs("gesdd_lwork", dtype=a.dtype)(m, n, compute_uv, full_matrices)[0]
    work = _allocate(a.dtype, int(optimal_size.real))
    real_work = [_allocate(real_dtype, rank * max(5 * rank + 7, 2 * (m + n) + 1))] if is_complex(a) else []
    u_columns, vt_rows = (m, n) if full_matrices else (rank, rank)
    # LAPACK may not terminate on a matrix that is not finite.
    is_finite = jnp.isfinite(a).all()
    matrices = _allocate(a.dtype, u_columns, m), m, _allocate(a.dtype, n, vt_rows), vt_rows
    args = m, n, select_broadcast(is_finite, a.T, 0), m, _allocate(real_dtype, rank), *matrices, work, work.size
    job, integer_work = "SA"[full_matrices] if compute_uv else "N", _allocate(np.int32, 8 * rank)
    _, s, u, vt, *_, info = _call("gesdd", "svd", a, job, *args, *real_work, integer_work, _allocate(np.int32, 1))
    return _replace_failure(select_broadcast(is_finite, info, -1), *([s, u.T, vt.T] if compute_uv else [s]))
