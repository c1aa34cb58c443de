"""Eigenvalues and singular values by Jacobi's method, for GPU kernels.

Round `k` of a sweep rotates all pairs of indices whose sum is `k` modulo the size. Those pairs are disjoint, so a round
is a few operations on whole arrays.

JAX returns cuSOLVER's vectors with no sign convention that could be matched, so a kernel computes no vectors.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from stagedflow._compiler.frontend.library.custom_operations import bind_operation
from stagedflow._compiler.frontend.library.loops import (
    LoopIndex,
    State,
    get_relative_indices,
    map_over_batch_axes,
    run_loop,
    select_broadcast,
)
from stagedflow._compiler.frontend.library.matrices import (
    check_decomposition_options,
    check_matrix,
    compute_abs1,
    compute_scale,
    conj,
    real,
    scale_parts,
    split_complex,
    subtract_multiple,
)
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS

# An operation without code. It is eliminated with the unused vectors, and otherwise the front end refuses the program.
VECTORS_PLACEHOLDER = "decomposition_vectors"
# A random matrix takes about 10 sweeps, and an ill-conditioned one up to 35. At the limit, the result is NaN.
_MAX_SWEEPS = 60

Pair = tuple[jax.Array, jax.Array]


class _Rotations(NamedTuple):
    """Row `i` becomes `(1 - versines[i]) * row[i] - sines[i] * row[partners[i]]`."""

    partners: jax.Array
    # Unlike a cosine, `1 - cosine` is accurate for a small angle, so the norms do not drift.
    versines: jax.Array
    sines: jax.Array
    # What each rotation subtracts from its diagonal entry.
    shifts: jax.Array


def _square_magnitude(x: jax.Array) -> jax.Array:
    first, *others = map(lax.square, split_complex(x))
    return sum(others, first)


def _gather_slices(x: jax.Array, indices: jax.Array, axis: int = 0) -> jax.Array:
    return jnp.take(x, indices, axis, mode="clip")


def _get_partners(size: int, round_index: LoopIndex) -> jax.Array:
    differences = jnp.asarray(-get_relative_indices(size, round_index))
    return lax.select(differences < 0, differences + size, differences)


def _compute_rotations(diagonal: jax.Array, couplings: jax.Array, partners: jax.Array, tolerance: float) -> _Rotations:
    """Diagonalize the 2 by 2 blocks of a scaled Hermitian matrix, whose entries `[i, partners[i]]` are `couplings`.

    A block is skipped if its coupling is below `tolerance` times the geometric mean of its diagonal.
    """
    indices, partner_diagonal = lax.iota(np.int32, len(partners)), _gather_slices(diagonal, partners)
    # Both rows of a pair use the same entry, or rounding errors would make their rotation non-unitary.
    couplings = lax.select(indices > partners, couplings, conj(_gather_slices(couplings, partners)))
    squares, half_gaps = _square_magnitude(couplings), 0.5 * (partner_diagonal - diagonal)
    is_rotated = (indices != partners) & (squares > float(np.finfo(diagonal.dtype).eps) ** 4)
    is_rotated &= squares > tolerance**2 * lax.abs(diagonal * partner_diagonal)
    denominators = lax.abs(half_gaps) + lax.sqrt(lax.square(half_gaps) + squares)
    is_smaller = lax.select(half_gaps == 0, indices < partners, half_gaps > 0)
    factors = select_broadcast(is_rotated, 1 / lax.select(is_smaller, denominators, -denominators), 0)
    shifts = squares * factors
    squared_tangents = shifts * factors
    secants = lax.sqrt(1 + squared_tangents)
    versines = squared_tangents / (secants * (1 + secants))
    return _Rotations(partners, versines, scale_parts(couplings, factors / secants), shifts)


def _rotate_slices(a: jax.Array, rotations: _Rotations, axis: int) -> jax.Array:
    """Rotate the rows of `a` if `axis` is 0, or its columns by the adjoint if it is 1."""
    sines = conj(rotations.sines) if axis else rotations.sines
    versines, sines = (lax.broadcast_in_dim(x, a.shape, (axis,)) for x in (rotations.versines, sines))
    return a + subtract_multiple(scale_parts(a, -versines), sines, _gather_slices(a, rotations.partners, axis))


def _run_sweeps(
    run_sweep: Callable[[State], tuple[State, jax.Array]], state: State, is_converged: jax.Array
) -> tuple[State, jax.Array]:
    """Repeat `run_sweep`, which also returns whether the state has converged."""
    return lax.while_loop(
        lambda carry: ~carry[2] & (carry[0] < _MAX_SWEEPS),
        lambda carry: (carry[0] + 1, *run_sweep(carry[1])),
        (lax.full((), 0, np.int32), state, is_converged),
    )[1:]


def _normalize_matrix(a: jax.Array) -> Pair:
    """Return `a` divided by a scale with which no square overflows, and the scale. If `a` is not finite, 0 and NaN."""
    is_finite, scale = jnp.isfinite(a).all(), compute_scale(lax.reduce_max(compute_abs1(a), (0, 1)))
    return select_broadcast(is_finite, scale_parts(a, 1 / scale), 0), select_broadcast(is_finite, scale, np.nan)


@map_over_batch_axes(2)
def _compute_eigenvalues(a: jax.Array, *, lower: bool) -> jax.Array:
    """The two-sided method. The diagonal is stored apart, so the other entries converge to zero."""
    n, shape, dtype = len(a), a.shape, a.dtype
    # Rotating the rounding errors between repeated eigenvalues would slow convergence, so they are dropped.
    tolerance = float(np.finfo(dtype).eps)
    get_indices = lambda axis: lax.broadcasted_iota(np.int32, shape, axis)
    a = lax.select(get_indices(0) > get_indices(1) if lower else get_indices(0) < get_indices(1), a, conj(a.T))
    a, scale = _normalize_matrix(lax.select(get_indices(0) == get_indices(1), real(a).astype(dtype), a))

    def gather_entries(a: jax.Array, columns: jax.Array) -> jax.Array:
        return _gather_slices(a.reshape(-1), n * lax.iota(np.int32, n) + columns)

    def run_round(round_index: LoopIndex, state: Pair) -> Pair:
        diagonal, off_diagonal = state
        partners = _get_partners(n, round_index)
        rotations = _compute_rotations(diagonal, gather_entries(off_diagonal, partners), partners, tolerance)
        rotated = _rotate_slices(_rotate_slices(off_diagonal, rotations, 0), rotations, 1)
        is_in_block = (get_indices(1) == get_indices(0)) | (get_indices(1) == partners[:, None])
        return diagonal - rotations.shifts, select_broadcast(is_in_block, 0, rotated)

    def run_sweep(state: Pair) -> tuple[Pair, jax.Array]:
        state = run_loop(0, n, run_round, state, unroll=a.size <= MAX_REGISTER_ELEMENTS)
        return state, _square_magnitude(state[1]).sum() <= tolerance**2

    state = real(gather_entries(a, lax.iota(np.int32, n))), select_broadcast(get_indices(0) == get_indices(1), 0, a)
    (diagonal, _), is_converged = _run_sweeps(run_sweep, state, lax.full((), n == 1))
    return select_broadcast(is_converged, lax.sort(diagonal) * scale, np.nan)


@map_over_batch_axes(2)
def _compute_singular_values(a: jax.Array) -> jax.Array:
    """The one-sided method, which rotates the rows until they are orthogonal."""
    rows, scale = _normalize_matrix(a if len(a) <= a.shape[1] else a.T)
    row_count, row_length = rows.shape
    # The rounding error of an inner product must not cause a rotation.
    tolerance = (2 + row_length**0.5) * float(np.finfo(a.dtype).eps)

    def run_round(round_index: LoopIndex, state: Pair) -> Pair:
        rows, is_orthogonal = state
        partners = _get_partners(row_count, round_index)
        inner_products = (rows * conj(_gather_slices(rows, partners))).sum(1)
        rotations = _compute_rotations(_square_magnitude(rows).sum(1), inner_products, partners, tolerance)
        return _rotate_slices(rows, rotations, 0), is_orthogonal & (rotations.shifts == 0)

    def run_sweep(rows: jax.Array) -> Pair:
        state = rows, lax.full((row_count,), True)
        rows, is_orthogonal = run_loop(0, row_count, run_round, state, unroll=a.size <= MAX_REGISTER_ELEMENTS)
        return rows, is_orthogonal.all()

    rows, is_converged = _run_sweeps(run_sweep, rows, lax.full((), row_count == 1))
    return select_broadcast(is_converged, lax.sort(lax.sqrt(_square_magnitude(rows).sum(1)))[::-1] * scale, np.nan)


def _check_operand(name: str, a: jax.Array, algorithm: object, subset_by_index: tuple[int, int] | None) -> None:
    if not a.size:
        raise NotImplementedError(f"{name} of an empty array")
    check_matrix(a, is_for_gpu=True)
    check_decomposition_options(name, algorithm, subset_by_index, min(a.shape[-2:]))


def _create_placeholder(a: jax.Array, row_count: int, column_count: int) -> jax.Array:
    shape = (*a.shape[:-2], row_count, column_count)
    return bind_operation(VECTORS_PLACEHOLDER, [], [ShapedArray(shape, np.finfo(a.dtype).dtype)])[0].astype(a.dtype)


def eigh(
    a: jax.Array, *, lower: bool, sort_eigenvalues: bool, subset_by_index: tuple[int, int] | None, algorithm: object
) -> list[jax.Array]:
    _check_operand("eigh", a, algorithm, subset_by_index)
    return [_create_placeholder(a, *a.shape[-2:]), _compute_eigenvalues(a, lower=lower)]


def svd(
    a: jax.Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: tuple[int, int] | None, algorithm: object
) -> list[jax.Array]:
    _check_operand("svd", a, algorithm, subset_by_index)
    m, n = a.shape[-2:]
    u_columns, vt_rows = (m, n) if full_matrices else (min(m, n), min(m, n))
    vectors = [_create_placeholder(a, m, u_columns), _create_placeholder(a, vt_rows, n)] if compute_uv else []
    return [_compute_singular_values(a), *vectors]
