"""Loops and indexing for both unrolled code, where the loop index is an `int`, and traced loops."""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

LoopIndex = int | jax.Array
State = TypeVar("State")
Result = TypeVar("Result")


def run_loop(
    start: LoopIndex, stop: LoopIndex, body: Callable[[LoopIndex, State], State], state: State, *, unroll: bool
) -> State:
    """Like `lax.fori_loop`, but the index is int32 even if 64-bit types are enabled."""
    if unroll:
        for i in range(start, stop):
            state = body(i, state)
        return state
    if isinstance(start, int) and isinstance(stop, int) and start >= stop:
        return state
    return lax.while_loop(
        lambda carry: lax.lt(carry[0], as_index(stop)),
        lambda carry: (lax.add(carry[0], as_index(1)), body(carry[0], carry[1])),
        (lax.full((), start, np.int32) if isinstance(start, int) else start, state),
    )[1]


def as_index(i: LoopIndex) -> ArrayLike:
    return np.int32(i) if isinstance(i, int) else i


def get_slice(x: jax.Array, i: LoopIndex, axis: int = 0) -> jax.Array:
    if isinstance(i, int):
        return lax.index_in_dim(x, i, axis, keepdims=False)
    return lax.dynamic_index_in_dim(x, i, axis, keepdims=False, allow_negative_indices=False)


def set_slice(x: jax.Array, i: LoopIndex, value: jax.Array, axis: int = 0) -> jax.Array:
    return lax.dynamic_update_index_in_dim(x, value, as_index(i), axis, allow_negative_indices=False)


def get_entry(matrix: jax.Array, i: LoopIndex, j: LoopIndex) -> jax.Array:
    return lax.reshape(lax.dynamic_slice(matrix, (as_index(i), as_index(j)), (1, 1), allow_negative_indices=False), ())


def set_entry(matrix: jax.Array, i: LoopIndex, j: LoopIndex, value: jax.Array) -> jax.Array:
    start_indices = as_index(i), as_index(j)
    return lax.dynamic_update_slice(matrix, lax.reshape(value, (1, 1)), start_indices, allow_negative_indices=False)


def get_relative_indices(size: int, origin: LoopIndex) -> np.ndarray | jax.Array:
    """Return `arange(size) - origin`. It is a constant in unrolled code, so that masked operations are eliminated."""
    return np.arange(size, dtype=np.int32) - origin if isinstance(origin, int) else lax.iota(np.int32, size) - origin


def select_broadcast(mask: ArrayLike, a: jax.Array | complex, b: jax.Array | complex) -> jax.Array:
    """Like `lax.select`, but broadcasts scalars. `a` or `b` must be an array, which determines the dtype."""
    dtype = next(x.dtype for x in (a, b) if isinstance(x, jax.Array))
    shape = max(map(np.shape, (mask, a, b)), key=len)
    return lax.select(mask, *(x if shape and np.shape(x) == shape else lax.full(shape, x, dtype) for x in (a, b)))  # type: ignore[arg-type]


def map_over_batch_axes(rank: int) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Map a function over the leading batch axes. Its first operand has `rank` core axes."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(function)
        def batched(*arrays: jax.Array, **params: object) -> Result:
            batch_shape = arrays[0].shape[:-rank]
            if not batch_shape:
                return function(*arrays, **params)
            flat = [x.reshape(math.prod(batch_shape), *x.shape[len(batch_shape) :]) for x in arrays]
            results = lax.map(lambda operands: function(*operands, **params), flat)
            return jax.tree.map(lambda x: x.reshape(*batch_shape, *x.shape[1:]), results)

        return batched

    return decorate
