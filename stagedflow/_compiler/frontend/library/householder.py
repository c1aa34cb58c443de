"""QR by Householder reflections, with LAPACK's signs and layout."""

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from stagedflow._compiler.frontend.library import lapack
from stagedflow._compiler.frontend.library.loops import (
    LoopIndex,
    get_relative_indices,
    get_slice,
    map_over_batch_axes,
    run_loop,
    select_broadcast,
    set_slice,
)
from stagedflow._compiler.frontend.library.matrices import (
    check_matrix,
    compute_abs1,
    compute_scale,
    conj,
    is_complex,
    multiply_add,
    real,
    scale_parts,
    should_call_lapack,
    split_complex,
    subtract_multiple,
)
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS


def _apply_reflector(a: jax.Array, k: LoopIndex, v: jax.Array, tau: jax.Array, column_mask: ArrayLike) -> jax.Array:
    """Multiply the masked columns of `a` by `1 - tau u u*`, where `u` is 0 before `k`, 1 at `k` and `v` after it."""
    m, unroll = len(a), isinstance(k, int)
    w = run_loop(
        k + 1, m, lambda i, w: multiply_add(conj(get_slice(v, i)), get_slice(a, i), w), get_slice(a, k), unroll=unroll
    )
    w = select_broadcast(tau == 0, 0, lax.mul(tau, w))

    def update(i: LoopIndex, a: jax.Array) -> jax.Array:
        row = get_slice(a, i)
        return set_slice(a, i, select_broadcast(column_mask, subtract_multiple(row, get_slice(v, i), w), row))

    first_row = get_slice(a, k)
    return run_loop(
        k + 1,
        m,
        update,
        set_slice(a, k, select_broadcast(column_mask, lax.sub(first_row, w), first_row)),
        unroll=unroll,
    )


def _compute_reflector(column: jax.Array, k: LoopIndex) -> tuple[jax.Array, jax.Array]:
    """Return `column` with the diagonal entry at `k` and the reflector below it, and the reflector's tau."""
    offsets, alpha = get_relative_indices(len(column), k), get_slice(column, k)
    subdiagonal_max = lax.reduce_max(select_broadcast(offsets > 0, compute_abs1(column), 0), (0,))
    # Scale by a power of two, so that no square or reciprocal overflows or underflows.
    scale = compute_scale(lax.max(subdiagonal_max, compute_abs1(alpha)))
    scaled = scale_parts(column, 1 / scale)
    norm = lax.sqrt(
        lax.reduce_sum(select_broadcast(offsets >= 0, sum(map(lax.square, split_complex(scaled))), 0), (0,))
    )
    is_negative = lax.bitcast_convert_type(real(alpha), np.dtype(f"int{8 * scale.dtype.itemsize}")) < 0
    beta, scaled_alpha = lax.select(is_negative, norm, -norm), scale_parts(alpha, 1 / scale)
    diagonal, beta = (beta * scale).astype(column.dtype), beta.astype(column.dtype)
    reflected = set_slice(
        select_broadcast(offsets > 0, lax.mul(scaled, 1 / (scaled_alpha - beta)), column), k, diagonal
    )
    is_identity = (subdiagonal_max == 0) & (lax.imag(alpha) == 0) if is_complex(alpha) else subdiagonal_max == 0
    return lax.select(is_identity, column, reflected), select_broadcast(is_identity, 0, (beta - scaled_alpha) / beta)


@map_over_batch_axes(2)
def geqrf(a: jax.Array, *, is_for_gpu: bool = False) -> list[jax.Array]:
    if should_call_lapack(a, is_for_gpu):
        return lapack.geqrf(a)
    check_matrix(a, is_for_gpu)

    def step(k: LoopIndex, state: list[jax.Array]) -> list[jax.Array]:
        a, taus = state
        column, tau = _compute_reflector(get_slice(a, k, axis=1), k)
        a = _apply_reflector(a, k, column, conj(tau), get_relative_indices(a.shape[1], k) > 0)
        return [set_slice(a, k, column, axis=1), set_slice(taus, k, tau)]

    return run_loop(
        0, min(a.shape), step, [a, lax.full((min(a.shape),), 0, a.dtype)], unroll=a.size <= MAX_REGISTER_ELEMENTS
    )


def _get_diagonal_offsets(shape: tuple[int, ...]) -> jax.Array:
    return lax.sub(lax.broadcasted_iota(np.int32, shape, 1), lax.broadcasted_iota(np.int32, shape, 0))


def _multiply_reflectors(reflectors: jax.Array, taus: jax.Array, width: int, is_for_gpu: bool) -> jax.Array:
    """Return the first `width` columns of the product of the reflections."""

    def step(step_index: LoopIndex, q: jax.Array) -> jax.Array:
        k = len(taus) - 1 - step_index
        return _apply_reflector(
            q, k, get_slice(reflectors, k, axis=1), get_slice(taus, k), get_relative_indices(width, k) >= 0
        )

    identity = (_get_diagonal_offsets((len(reflectors), width)) == 0).astype(taus.dtype)
    if should_call_lapack(identity, is_for_gpu):
        return lapack.multiply_reflectors(reflectors, taus, width)
    check_matrix(identity, is_for_gpu)
    return run_loop(0, len(taus), step, identity, unroll=identity.size <= MAX_REGISTER_ELEMENTS)


@map_over_batch_axes(2)
def householder_product(a: jax.Array, taus: jax.Array, *, is_for_gpu: bool = False) -> jax.Array:
    return _multiply_reflectors(a, taus, a.shape[1], is_for_gpu)


@map_over_batch_axes(2)
def ormqr(
    a: jax.Array, taus: jax.Array, c: jax.Array, *, left: bool, transpose: bool, is_for_gpu: bool = False
) -> jax.Array:
    """Multiply `c` by the product of the reflections in `a` and `taus`, or by its adjoint."""
    check_matrix(a, is_for_gpu)
    check_matrix(c, is_for_gpu)
    if not c.size:
        return c
    # c Q is the adjoint of Q* c*.
    rows, is_adjoint = (c, transpose) if left else (conj(c.T), not transpose)

    def apply_reflection(step: LoopIndex, rows: jax.Array) -> jax.Array:
        k = step if is_adjoint else len(taus) - 1 - step
        tau = get_slice(taus, k)
        # LAPACK does not read a reflector whose tau is zero.
        reflector = select_broadcast(tau == 0, 0, get_slice(a, k, axis=1))
        return _apply_reflector(rows, k, reflector, conj(tau) if is_adjoint else tau, np.True_)

    rows = run_loop(
        0,
        len(taus),
        apply_reflection,
        rows,
        unroll=rows.size <= MAX_REGISTER_ELEMENTS and a.size <= MAX_REGISTER_ELEMENTS,
    )
    return rows if left else conj(rows.T)


@map_over_batch_axes(2)
def qr(
    a: jax.Array, *, pivoting: bool, full_matrices: bool, use_magma: bool | None, is_for_gpu: bool = False
) -> list[jax.Array]:
    if pivoting:
        raise NotImplementedError("QR with column pivoting")
    packed, taus = geqrf(a, is_for_gpu=is_for_gpu)
    width = len(a) if full_matrices else min(a.shape)
    r = lax.slice_in_dim(packed, 0, width)
    return [
        _multiply_reflectors(packed, taus, width, is_for_gpu),
        select_broadcast(_get_diagonal_offsets(r.shape) >= 0, r, 0),
    ]
