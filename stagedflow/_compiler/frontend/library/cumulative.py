"""Cumulative operations, argmax and argmin."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stagedflow._compiler.frontend.library.loops import (
    LoopIndex,
    get_slice,
    run_loop,
    select_broadcast,
    set_slice,
)
from stagedflow._compiler.loops.arithmetic import get_identity
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS

Combine = Callable[[jax.Array, jax.Array], jax.Array]
Pair = tuple[jax.Array, jax.Array]

# XLA accumulates in blocks of this length too, so the rounding errors are alike.
BLOCK_SIZE = 16
# Above these lengths, two reductions that are vectorized along it are faster than sequential searches: those that are
# enough to fill SIMD lanes, and fewer.
_MAX_VECTORIZED_SEARCH_LENGTH, _MAX_SCALAR_SEARCH_LENGTH = 32, 7
_MIN_VECTORIZED_SEARCHES = 8


def _accumulate_sequentially(combine: Combine, x: jax.Array, axis: int) -> jax.Array:
    def step(i: LoopIndex, state: Pair) -> Pair:
        total = combine(state[1], get_slice(state[0], i, axis))
        return set_slice(state[0], i, total, axis), total

    # logaddexp expands to many instructions.
    unroll = x.size <= (4 if combine is jnp.logaddexp else MAX_REGISTER_ELEMENTS)
    return run_loop(1, x.shape[axis], step, (x, get_slice(x, 0, axis)), unroll=unroll)[0]


def _accumulate_in_blocks(combine: Combine, x: jax.Array) -> jax.Array:
    """Accumulate along the first axis, with an error that grows only with the logarithm of its length."""
    n, *trailing_shape = x.shape
    if n <= 2 * BLOCK_SIZE:
        return _accumulate_sequentially(combine, x, 0)
    padded = lax.pad(x, x.dtype.type(0), [(0, -n % BLOCK_SIZE, 0)] + [(0, 0, 0)] * len(trailing_shape))
    blocks = _accumulate_sequentially(
        combine, padded.reshape(len(padded) // BLOCK_SIZE, BLOCK_SIZE, *trailing_shape), 1
    )
    block_totals = _accumulate_in_blocks(combine, get_slice(blocks, BLOCK_SIZE - 1, 1))
    later_blocks = combine(
        lax.expand_dims(lax.slice_in_dim(block_totals, 0, -1), (1,)), lax.slice_in_dim(blocks, 1, None)
    )
    return lax.slice_in_dim(lax.concatenate([get_slice(blocks, 0), later_blocks.reshape(-1, *trailing_shape)], 0), 0, n)


def accumulate_axis(combine: Combine, x: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    if not x.size:
        return x
    y = lax.rev(x, (axis,)) if reverse else x
    if combine in (lax.max, lax.min) or not jnp.issubdtype(x.dtype, np.inexact):
        y = _accumulate_sequentially(combine, y, axis)
    else:
        y = jnp.moveaxis(y, axis, 0).astype(np.float32 if x.dtype.itemsize < 4 else x.dtype)
        y = jnp.moveaxis(_accumulate_in_blocks(combine, y), 0, axis).astype(x.dtype)
    return lax.rev(y, (axis,)) if reverse else y


def find_extremum_index(is_argmax: bool, x: jax.Array, *, axes: tuple[int], index_dtype: np.dtype) -> jax.Array:
    """Return the index of the first NaN, or else of the first maximum or minimum."""
    (axis,) = axes
    n = x.shape[axis]
    x = x.astype(np.uint8) if x.dtype == bool else x
    if n > (_MAX_VECTORIZED_SEARCH_LENGTH if x.size >= _MIN_VECTORIZED_SEARCHES * n else _MAX_SCALAR_SEARCH_LENGTH):
        extremum = lax.expand_dims((lax.reduce_max if is_argmax else lax.reduce_min)(x, axes), axes)
        is_extremum = lax.bitwise_or(lax.eq(x, extremum), lax.ne(x, x))
        return lax.reduce_min(
            select_broadcast(is_extremum, lax.broadcasted_iota(np.int32, x.shape, axis), n), axes
        ).astype(index_dtype)

    def select_extremum(best: Pair, candidate: Pair) -> Pair:
        keeps_best = lax.bitwise_or((lax.le if is_argmax else lax.ge)(candidate[0], best[0]), lax.ne(best[0], best[0]))
        return lax.select(keeps_best, best[0], candidate[0]), lax.select(keeps_best, best[1], candidate[1])

    # The combiner is not commutative: a kernel applies a variadic reduction to its terms in order.
    initial = x.dtype.type(get_identity("maximum" if is_argmax else "minimum", x.dtype).constant), np.int32(0)
    indices = lax.broadcasted_iota(np.int32, x.shape, axis)
    return lax.reduce((x, indices), initial, select_extremum, axes)[1].astype(index_dtype)
