"""Tridiagonal solves by Gaussian elimination with partial pivoting, as in LAPACK's `gtsv`."""

import jax
import numpy as np
from jax import lax

from stagedflow._compiler.frontend.library.loops import map_over_batch_axes, select_broadcast
from stagedflow._compiler.frontend.library.matrices import check_dtype, compute_abs1, get_nan

Arrays = tuple[jax.Array, ...]


def _eliminate_row(current: Arrays, next_row: Arrays) -> tuple[Arrays, Arrays]:
    """Eliminate one column. Return the row that remains, and the pivot row, which is a row of the triangular factor.

    A row has its coefficients from this column on, then its right-hand sides. `current` has only two coefficients.
    """
    (diagonal, upper, rhs), (next_lower, next_diagonal, next_upper, next_rhs) = current, next_row
    keeps_order = compute_abs1(diagonal) >= compute_abs1(next_lower)
    pairs = (diagonal, next_lower), (upper, next_diagonal), (rhs, next_rhs)
    pivot, pivot_upper, pivot_rhs = (lax.select(keeps_order, a, b) for a, b in pairs)
    other, other_upper, other_rhs = (lax.select(keeps_order, b, a) for a, b in pairs)
    # A zero pivot makes this 0 / 0, and the NaN reaches every element of the solution.
    factor = other / pivot
    remaining = (
        other_upper - factor * pivot_upper,
        lax.select(keeps_order, next_upper, -factor * next_upper),
        other_rhs - factor * pivot_rhs,
    )
    return remaining, (pivot, pivot_upper, select_broadcast(keeps_order, 0, next_upper), pivot_rhs)


def _substitute_row(solved: Arrays, row: Arrays) -> tuple[Arrays, jax.Array]:
    """Solve `row` of the triangular factor, given the two rows of the solution after it."""
    pivot, upper, second_upper, rhs = row
    x = (rhs - upper * solved[0] - second_upper * solved[1]) / pivot
    return (x, solved[0]), x


@map_over_batch_axes(1)
def solve_tridiagonal(
    lower: jax.Array, diagonal: jax.Array, upper: jax.Array, rhs: jax.Array, *, perturb_singular: bool = False
) -> jax.Array:
    """Return the solution, which is all NaN if a pivot is zero. `lower[0]` and `upper[-1]` are ignored.

    Like LAPACK, this uses no `fma`, so that the same matrices have a pivot of exactly zero.
    """
    check_dtype(rhs)
    if perturb_singular:
        raise NotImplementedError("tridiagonal_solve with perturb_singular=True")
    if not rhs.size:
        return rhs
    upper = select_broadcast(lax.iota(np.int32, len(upper)) < len(upper) - 1, upper, 0)
    later_rows = tuple(lax.slice_in_dim(x, 1, None) for x in (lower, diagonal, upper, rhs))
    first_row = tuple(lax.index_in_dim(x, 0, keepdims=False) for x in (diagonal, upper, rhs))
    (pivot, _, last_rhs), factor_rows = lax.scan(_eliminate_row, first_row, later_rows)
    last = select_broadcast(pivot == 0, get_nan(rhs), last_rhs / pivot)
    solved: Arrays = last, lax.full_like(last, 0)
    _, earlier_rows = lax.scan(_substitute_row, solved, factor_rows, reverse=True)
    return lax.concatenate([earlier_rows, lax.expand_dims(last, (0,))], 0)
