"""Cholesky, LU and triangular solves, with LAPACK's conventions."""

import jax
import numpy as np
from jax import lax

from stagedflow._compat.version import CHOLESKY_FAILS_ON_NAN
from stagedflow._compiler.frontend.library import lapack
from stagedflow._compiler.frontend.library.loops import (
    LoopIndex,
    as_index,
    get_entry,
    get_relative_indices,
    get_slice,
    map_over_batch_axes,
    run_loop,
    select_broadcast,
    set_entry,
    set_slice,
)
from stagedflow._compiler.frontend.library.matrices import (
    check_matrix,
    compute_abs1,
    conj,
    get_nan,
    real,
    should_call_lapack,
    split_complex,
    subtract_multiple,
)
from stagedflow._compiler.frontend.library.subnormals import SCALE
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS

Pair = tuple[jax.Array, jax.Array]


@map_over_batch_axes(2)
def cholesky(a: jax.Array, *, is_for_gpu: bool = False) -> jax.Array:
    """Reads and writes the lower triangle. All of the result is NaN unless the matrix is positive definite."""
    if should_call_lapack(a, is_for_gpu):
        return lapack.cholesky(a)
    check_matrix(a, is_for_gpu)
    n, unroll = len(a), a.size <= MAX_REGISTER_ELEMENTS

    def factor_column(j: LoopIndex, state: Pair) -> Pair:
        columns, is_definite = state

        def subtract(k: LoopIndex, state: Pair) -> Pair:
            column, pivot = state
            factor = get_entry(columns, k, j)
            for part in split_complex(factor):
                pivot = subtract_multiple(pivot, part, part)
            return subtract_multiple(column, conj(factor), get_slice(columns, k)), pivot

        original_column = get_slice(columns, j)
        column, pivot = run_loop(0, j, subtract, (original_column, real(get_entry(columns, j, j))), unroll=unroll)
        root = lax.sqrt(pivot)
        column, is_valid_pivot = lax.mul(column, (1 / root).astype(a.dtype)), pivot > 0
        if not CHOLESKY_FAILS_ON_NAN:  # OpenBLAS also zeroes the column if the scale is zero, even if it has NaNs
            column, is_valid_pivot = select_broadcast(root == np.inf, lax.full_like(column, 0), column), ~(pivot <= 0)
        column = select_broadcast(get_relative_indices(n, j) > 0, column, original_column)
        return set_entry(set_slice(columns, j, column), j, j, root.astype(a.dtype)), is_definite & is_valid_pivot

    columns, is_definite = run_loop(0, n, factor_column, (a.T, lax.full((), True)), unroll=unroll)
    return select_broadcast(is_definite, columns.T, get_nan(a))


@map_over_batch_axes(2)
def triangular_solve(
    a: jax.Array,
    b: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
    is_for_gpu: bool = False,
) -> jax.Array:
    if not b.size:
        return b
    if should_call_lapack(a, is_for_gpu):
        return lapack.triangular_solve(a, b, left_side, lower, transpose_a, conjugate_a, unit_diagonal)
    check_matrix(a, is_for_gpu)
    # x a = b is the transpose of a problem on the left side.
    rows = b if left_side else b.T
    is_transposed = transpose_a == left_side
    n, unroll = len(a), a.size <= MAX_REGISTER_ELEMENTS

    def get_row_index(step: LoopIndex) -> LoopIndex:
        return step if lower != is_transposed else n - 1 - step

    def get_coefficient(i: LoopIndex, j: LoopIndex) -> jax.Array:
        value = get_entry(a, j, i) if is_transposed else get_entry(a, i, j)
        return conj(value) if conjugate_a else value

    def solve_row(step: LoopIndex, rows: jax.Array) -> jax.Array:
        i = get_row_index(step)

        def subtract(earlier_step: LoopIndex, row: jax.Array) -> jax.Array:
            k = get_row_index(earlier_step)
            return subtract_multiple(row, get_coefficient(i, k), get_slice(rows, k))

        row = run_loop(0, step, subtract, get_slice(rows, i), unroll=unroll)
        if not unit_diagonal:
            row = lax.div(row, get_coefficient(i, i)) if row.size == 1 else lax.mul(row, 1 / get_coefficient(i, i))
        return set_slice(rows, i, row)

    rows = run_loop(0, n, solve_row, rows, unroll=unroll)
    return rows if left_side else rows.T


def _find_pivot(a: jax.Array, k: LoopIndex, unroll: bool) -> jax.Array:
    """Return the first row index from `k` with the largest magnitude in column `k`."""

    def update_maximum(i: LoopIndex, state: Pair) -> Pair:
        largest, row = state
        magnitude = compute_abs1(get_entry(a, i, k))
        is_larger = lax.gt(magnitude, largest)
        return lax.select(is_larger, magnitude, largest), lax.select(is_larger, as_index(i), row)

    return run_loop(
        k + 1, len(a), update_maximum, (compute_abs1(get_entry(a, k, k)), lax.full((), k, np.int32)), unroll=unroll
    )[1]


@map_over_batch_axes(2)
def lu(a: jax.Array, *, is_for_gpu: bool = False) -> list[jax.Array]:
    if should_call_lapack(a, is_for_gpu):
        a, pivots = lapack.factor_lu(a)
        return [a, pivots, lu_pivots_to_permutation(pivots, permutation_size=len(a))]
    check_matrix(a, is_for_gpu)
    (m, n), unroll = a.shape, a.size <= MAX_REGISTER_ELEMENTS

    def eliminate_column(k: LoopIndex, state: Pair) -> Pair:
        a, pivots = state
        p = _find_pivot(a, k, unroll)
        pivot_row, displaced_row, pivot = get_slice(a, p), get_slice(a, k), get_entry(a, p, k)
        displaced_entry = get_entry(a, k, k)
        # A zero column is left unchanged.
        pivot = select_broadcast(pivot == 0, 1, pivot)
        # The reciprocal of a subnormal pivot can overflow, and the pivots of a low-rank matrix can be subnormal.
        is_subnormal = compute_abs1(pivot) < np.finfo(a.dtype).tiny
        scale = select_broadcast(is_subnormal, SCALE, lax.full_like(pivot, 1))
        inverse = 1 / (pivot * scale)
        is_trailing_column = get_relative_indices(n, k) > 0

        def eliminate_row(i: LoopIndex, a: jax.Array) -> jax.Array:
            # The pivot row differs between batch elements. A select in each row avoids a scatter.
            is_swapped = lax.eq(p, as_index(i))
            row = lax.select(is_swapped, displaced_row, get_slice(a, i))
            factor = lax.mul(lax.mul(lax.select(is_swapped, displaced_entry, get_entry(a, i, k)), scale), inverse)
            return set_entry(
                set_slice(a, i, select_broadcast(is_trailing_column, subtract_multiple(row, factor, pivot_row), row)),
                i,
                k,
                factor,
            )

        return set_slice(run_loop(k + 1, m, eliminate_row, a, unroll=unroll), k, pivot_row), set_slice(pivots, k, p)

    a, pivots = run_loop(0, min(m, n), eliminate_column, (a, lax.full((min(m, n),), 0, np.int32)), unroll=unroll)
    return [a, pivots, lu_pivots_to_permutation(pivots, permutation_size=m)]


@map_over_batch_axes(1)
def lu_pivots_to_permutation(pivots: jax.Array, *, permutation_size: int) -> jax.Array:
    def swap(k: LoopIndex, permutation: jax.Array) -> jax.Array:
        p = get_slice(pivots, k)
        p = lax.select(p < 0, p + permutation_size, p)
        return select_broadcast(
            get_relative_indices(permutation_size, p) == 0,
            get_slice(permutation, k),
            set_slice(permutation, k, get_slice(permutation, p)),
        )

    return run_loop(
        0, len(pivots), swap, lax.iota(np.int32, permutation_size), unroll=len(pivots) ** 2 <= MAX_REGISTER_ELEMENTS
    )
