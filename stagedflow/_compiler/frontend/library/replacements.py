"""JAX implementations of the primitives that lower to a library call, or to StableHLO that kernels do not support.

Each function takes the primitive's operands and parameters and returns its results, or raises
`NotImplementedError`.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from stagedflow._compat.primitives import geqrf_p, get_jax_primitive
from stagedflow._compiler.frontend.library import (
    cumulative,
    elimination,
    fourier,
    householder,
    jacobi,
    lapack,
    sorting,
    threefry,
    tridiagonal,
    windows,
)
from stagedflow._compiler.frontend.library.elementwise_rules import ELEMENTWISE_REPLACEMENTS

Replacements = dict[Primitive, Callable[..., jax.Array | list[jax.Array]]]

_FACTORIZATIONS: Replacements = {
    lax.linalg.cholesky_p: elimination.cholesky,
    lax.linalg.triangular_solve_p: elimination.triangular_solve,
    lax.linalg.lu_p: elimination.lu,
    lax.linalg.qr_p: householder.qr,
    geqrf_p: householder.geqrf,
    lax.linalg.householder_product_p: householder.householder_product,
    lax.linalg.ormqr_p: householder.ormqr,
}
REPLACEMENTS: Replacements = {
    **ELEMENTWISE_REPLACEMENTS,
    **_FACTORIZATIONS,
    lax.linalg.lu_pivots_to_permutation_p: elimination.lu_pivots_to_permutation,
    lax.linalg.tridiagonal_solve_p: tridiagonal.solve_tridiagonal,
    get_jax_primitive("iota_2x32_shape"): threefry.create_counters,
    lax.linalg.eigh_p: lapack.eigh,
    lax.linalg.svd_p: lapack.svd,
    lax.fft_p: fourier.fft,
    lax.sort_p: sorting.sort,
    lax.top_k_p: sorting.top_k,
    lax.cumsum_p: partial(cumulative.accumulate_axis, lax.add),
    lax.cumprod_p: partial(cumulative.accumulate_axis, lax.mul),
    lax.cummax_p: partial(cumulative.accumulate_axis, lax.max),
    lax.cummin_p: partial(cumulative.accumulate_axis, lax.min),
    lax.cumlogsumexp_p: partial(cumulative.accumulate_axis, jnp.logaddexp),
    lax.argmax_p: partial(cumulative.find_extremum_index, True),
    lax.argmin_p: partial(cumulative.find_extremum_index, False),
    lax.conv_general_dilated_p: windows.convolve,
    lax.reduce_window_sum_p: partial(windows.reduce_window, lax.add),
    lax.reduce_window_max_p: partial(windows.reduce_window, lax.max),
    lax.reduce_window_min_p: partial(windows.reduce_window, lax.min),
}
# These override `REPLACEMENTS` in a GPU kernel, which cannot call LAPACK.
GPU_REPLACEMENTS: Replacements = {
    **{primitive: partial(f, is_for_gpu=True) for primitive, f in _FACTORIZATIONS.items()},
    lax.linalg.eigh_p: jacobi.eigh,
    lax.linalg.svd_p: jacobi.svd,
}
