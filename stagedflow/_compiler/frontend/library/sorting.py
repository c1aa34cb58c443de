"""Sorting networks, and a merge sort. The control flow is independent of the data, so SIMD lanes never diverge."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stagedflow._compiler.frontend.library.loops import (
    LoopIndex,
    as_index,
    get_slice,
    map_over_batch_axes,
    run_loop,
    set_slice,
)
from stagedflow._compiler.frontend.library.matrices import split_complex
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS
from stagedflow._ir.values import undefined_p

Arrays = list[jax.Array]

# A network makes more comparisons than a merge sort, by a factor that grows with the length, but gathers nothing.
MAX_NETWORK_LENGTH = 256


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, np.floating)


def _is_less(a: jax.Array, b: jax.Array) -> jax.Array:
    """In lax's order for sorting, the two zeros are equal, and so are all NaNs, which come last."""
    return lax.bitwise_and(lax.bitwise_not(lax.ge(a, b)), lax.eq(a, a)) if _is_float(a) else lax.lt(a, b)


def _is_out_of_order(first: Arrays, second: Arrays, num_keys: int) -> jax.Array:
    *major, minor = [
        pair
        for a, b in zip(first[:num_keys], second[:num_keys], strict=True)
        for pair in zip(split_complex(b), split_complex(a), strict=True)
    ]
    is_swapped = _is_less(*minor)
    for b, a in reversed(major):
        is_swapped = lax.bitwise_or(_is_less(b, a), lax.bitwise_and(lax.bitwise_not(_is_less(a, b)), is_swapped))
    return is_swapped


def _compare_and_swap(first: Arrays, second: Arrays, num_keys: int) -> tuple[Arrays, Arrays]:
    """Return the two records in sorted order. Equal records are not swapped."""
    is_swapped, pairs = _is_out_of_order(first, second, num_keys), list(zip(first, second, strict=True))
    return [lax.select(is_swapped, b, a) for a, b in pairs], [lax.select(is_swapped, a, b) for a, b in pairs]


def _compare_and_swap_adjacent(arrays: Arrays, start: int, num_keys: int) -> Arrays:
    n = len(arrays[0])
    stop = n - (n - start) % 2
    if start == stop:
        return arrays
    first, second = ([lax.slice_in_dim(x, start + k, stop, 2) for x in arrays] for k in (0, 1))
    results = []
    for x, a, b in zip(arrays, *_compare_and_swap(first, second, num_keys), strict=True):
        interleaved = lax.concatenate([lax.expand_dims(a, (1,)), lax.expand_dims(b, (1,))], 1)
        middle = lax.reshape(interleaved, (stop - start, *x.shape[1:]))
        segments = lax.slice_in_dim(x, 0, start), middle, lax.slice_in_dim(x, stop, n)
        results.append(lax.concatenate([segment for segment in segments if len(segment)], 0))
    return results


def _transposition_sort(arrays: Arrays, num_keys: int) -> Arrays:
    """Odd-even transposition sort. It is stable without an index key, so it is faster for short arrays."""
    n = len(arrays[0])

    def run_two_rounds(_: LoopIndex, arrays: Arrays) -> Arrays:
        return _compare_and_swap_adjacent(_compare_and_swap_adjacent(arrays, 0, num_keys), 1, num_keys)

    arrays = run_loop(0, n // 2, run_two_rounds, arrays, unroll=n <= 5)
    return _compare_and_swap_adjacent(arrays, 0, num_keys) if n % 2 else arrays


def _get_merge_exchange_stages(n: int) -> np.ndarray:
    """Batcher's network. A stage compares `i` with `i + distance`, for the first `count` with `i & bit == value`."""
    bits = [1 << k for k in reversed(range((n - 1).bit_length()))]
    stages = []
    for bit in bits:
        for value, distance in [(0, bit), *((bit, larger - bit) for larger in bits if larger > bit)]:
            stages.append((bit, value, distance, np.count_nonzero(np.arange(n - distance) & bit == value)))
    return np.array(stages, np.int32)


def _merge_exchange_sort(arrays: Arrays, num_keys: int) -> Arrays:
    def run_stage(arrays: Arrays, stage: jax.Array) -> tuple[Arrays, None]:
        bit, value, distance, count = (get_slice(stage, k) for k in range(4))

        def compare(t: LoopIndex, arrays: Arrays) -> Arrays:
            # Insert the fixed bit into `t`.
            i = t + (-bit & t) + value
            j = i + distance
            first, second = _compare_and_swap(
                [get_slice(x, i) for x in arrays], [get_slice(x, j) for x in arrays], num_keys
            )
            return [set_slice(set_slice(x, i, a), j, b) for x, a, b in zip(arrays, first, second, strict=True)]

        return run_loop(0, count, compare, arrays, unroll=False), None

    return lax.scan(run_stage, arrays, jnp.asarray(_get_merge_exchange_stages(len(arrays[0]))))[0]


@map_over_batch_axes(1)
def _merge_sort(*arrays: jax.Array, num_keys: int) -> Arrays:
    """Merge pairs of sorted runs, from runs of one element, until one run is left."""
    n = len(arrays[0])

    def merge_runs(level: LoopIndex, sources: Arrays) -> Arrays:
        length = lax.shift_left(np.int32(1), as_index(level))

        def take_least(k: LoopIndex, state: tuple[jax.Array, Arrays]) -> tuple[jax.Array, Arrays]:
            start = (-2 * length) & k
            middle, stop = lax.min(start + length, np.int32(n)), lax.min(start + 2 * length, np.int32(n))
            i = lax.select(start == k, start, state[0])
            j = middle + k - i
            first, second = ([get_slice(x, index) for x in sources] for index in (i, j))
            takes_second = (i == middle) | ((j < stop) & _is_out_of_order(first, second, num_keys))
            records = zip(state[1], first, second, strict=True)
            merged = [set_slice(y, k, lax.select(takes_second, b, a)) for y, a, b in records]
            return i + (~takes_second).astype(np.int32), merged

        merged = [undefined_p.bind(aval=jax.typeof(x)) for x in sources]
        return run_loop(0, n, take_least, (lax.full((), 0, np.int32), merged), unroll=False)[1]

    return run_loop(0, (n - 1).bit_length(), merge_runs, list(arrays), unroll=False)


def _stable_sort(arrays: Arrays, num_keys: int) -> Arrays:
    """Sort along the first axis."""
    if len(arrays[0]) > MAX_NETWORK_LENGTH:
        return _move_axes(_merge_sort(*_move_axes(arrays, 0, -1), num_keys=num_keys), -1, 0)
    if len(arrays[0]) <= MAX_REGISTER_ELEMENTS:
        return _transposition_sort(arrays, num_keys)
    if num_keys == len(arrays) and all(x.dtype.kind in "biu" for x in arrays):
        return _merge_exchange_sort(arrays, num_keys)
    # Records with equal keys are distinguishable, so the original index is the last key.
    indices = lax.broadcasted_iota(np.int32, arrays[0].shape, 0)
    arrays = _merge_exchange_sort([*arrays[:num_keys], indices, *arrays[num_keys:]], num_keys + 1)
    return arrays[:num_keys] + arrays[num_keys + 1 :]


def _move_axes(arrays: Sequence[jax.Array], source: int, destination: int) -> Arrays:
    return [jnp.moveaxis(x, source, destination) for x in arrays]


def sort(*arrays: jax.Array, dimension: int, is_stable: bool, num_keys: int) -> Arrays:
    if any(jnp.issubdtype(x.dtype, jax.dtypes.extended) for x in arrays):
        raise NotImplementedError("sorting random keys")
    if not arrays[0].size:
        return list(arrays)
    return _move_axes(_stable_sort(_move_axes(arrays, dimension, 0), num_keys), 0, dimension)


def _flip_negatives(bits: jax.Array) -> jax.Array:
    """Convert between the bits of a float and an integer with the same total order. This is an involution."""
    return lax.select(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _insert_largest(keys: jax.Array, k: int) -> Arrays:
    """Insert each key into a sorted array of the `k` largest so far."""
    shape = (k, *keys.shape[1:])
    slots = lax.broadcasted_iota(np.int32, shape, 0)

    def shift_down(x: jax.Array) -> jax.Array:
        return lax.pad(x, x.dtype.type(0), [(1, -1, 0)] + [(0, 0, 0)] * (x.ndim - 1))

    def insert(i: LoopIndex, best: Arrays) -> Arrays:
        new = lax.broadcast(get_slice(keys, i), (k,)), lax.full(shape, i, np.int32)
        is_displaced = lax.bitwise_or(lax.gt(new[0], best[0]), lax.ge(slots, as_index(i)))
        return [
            lax.select(is_displaced, lax.select(shift_down(is_displaced), shift_down(x), y), x)
            for x, y in zip(best, new, strict=True)
        ]

    return run_loop(0, len(keys), insert, [lax.full(shape, 0, keys.dtype), slots], unroll=keys.size <= 4)


def top_k(x: jax.Array, *, k: int, axis: int, is_stable: bool = True) -> Arrays:
    """Unlike `sort`, this distinguishes -0.0 from 0.0, and a NaN is first or last by its sign."""
    keys = jnp.moveaxis(x, axis, 0)
    if _is_float(x):
        keys = _flip_negatives(lax.bitcast_convert_type(keys, np.dtype(f"int{8 * x.dtype.itemsize}")))
    if 0 < k <= MAX_REGISTER_ELEMENTS:
        keys, indices = _insert_largest(keys, k)
    else:
        sorted_pair = sort(
            ~keys, lax.broadcasted_iota(np.int32, keys.shape, 0), dimension=0, is_stable=True, num_keys=2
        )
        keys, indices = ~lax.slice_in_dim(sorted_pair[0], 0, k), lax.slice_in_dim(sorted_pair[1], 0, k)
    values = lax.bitcast_convert_type(_flip_negatives(keys), x.dtype) if _is_float(x) else keys
    return _move_axes([values, indices], 0, axis)
