"""The tree of combinations of an associative scan, evaluated a level at a time or in blocks.

Both evaluations use lax's tree. The prefix of `n` elements folds one balanced subtree for each set bit of `n`, the
largest first. So it has at most `2 * log2(n)` combinations in series, which bounds its rounding error.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import get_slice_aval, typeof
from stagedflow._ir import values
from stagedflow._ir.views import Scan

# The leaves of one element, or of a batch of elements.
Leaves = list[Array]
Operator = Callable[[Leaves, Leaves], Leaves]

# Each level of blocks is two loops to compile. Once the length is reduced by this factor, the rest is left to XLA.
_MAX_REDUCTION = 256
_MIN_RECURSION_LENGTH = 64
# `explain` leaves out the loops that have no name.
_DEBUG_INFO = jaxprs.DebugInfo("associative_scan", "fn", None, None)


def scan_in_parallel(combine: Operator, arrays: Leaves, axis: int, reverse: bool) -> Leaves:
    """Scan with `combine`, which takes batches along `axis`, without a loop."""
    reverse_all = lambda xs: [lax.rev(x, [axis]) for x in xs] if reverse else xs
    return reverse_all(_scan_by_levels(combine, reverse_all(arrays), axis))


def _scan_by_levels(combine: Operator, arrays: Leaves, axis: int) -> Leaves:
    """Combine neighbours, scan the pairs, and then fill in the elements between them."""
    size = arrays[0].shape[axis]
    if size < 2:
        return arrays

    def slice_all(leaves: Leaves, start: int, stop: int, stride: int = 1) -> Leaves:
        return [lax.slice_in_dim(x, start, stop, stride, axis) for x in leaves]

    pairs = combine(slice_all(arrays, 0, size - 1, 2), slice_all(arrays, 1, size, 2))
    odd_prefixes = _scan_by_levels(combine, pairs, axis)
    even_tail = combine(slice_all(odd_prefixes, 0, (size - 1) // 2), slice_all(arrays, 2, size, 2))
    even_prefixes = [lax.concatenate(parts, axis) for parts in zip(slice_all(arrays, 0, 1), even_tail, strict=True)]
    return [_interleave(even, odd, axis) for even, odd in zip(even_prefixes, odd_prefixes, strict=True)]


def _interleave(even: Array, odd: Array, axis: int) -> Array:
    """Pad both and add them. It takes only lax's own primitives for this, which Quax types have rules for."""
    if jax.dtypes.issubdtype(even.dtype, jax.dtypes.prng_key):
        data = _interleave(jax.random.key_data(even), jax.random.key_data(odd), axis)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(even))
    size = even.shape[axis] + odd.shape[axis]

    def pad_interior(x: Array, start: int) -> Array:
        widths = [(start, (size - start + 1) % 2, 1) if i == axis else (0, 0, 0) for i in range(x.ndim)]
        # Adding +0.0 would turn -0.0 into +0.0. Adding -0.0 changes nothing.
        identity = np.array(complex(-0.0, -0.0) if x.dtype.kind == "c" else -0.0).astype(x.dtype)
        return lax.pad(x, identity, widths)

    return (lax.bitwise_or if even.dtype == bool else lax.add)(pad_interior(even, 0), pad_interior(odd, 1))


def _select(condition: Array, on_true: Leaves, on_false: Leaves) -> Leaves:
    return [values.select(condition, x, y) for x, y in zip(on_true, on_false, strict=True)]


def _reduce_balanced(combine: Operator, elements: Sequence[Leaves]) -> Leaves:
    if len(elements) == 1:
        return elements[0]
    half = len(elements) // 2
    return combine(_reduce_balanced(combine, elements[:half]), _reduce_balanced(combine, elements[half:]))


def _scan_within_block(
    combine: Operator, prepend_prefix: Callable[[Leaves], Leaves], elements: Sequence[Leaves]
) -> list[Leaves]:
    """Return the prefixes that end at `elements`, which are the start of a block and not all of it."""
    prefixes: list[Leaves] = []
    for end in range(1, len(elements) + 1):
        start = end & (end - 1)
        subtree = _reduce_balanced(combine, elements[start:end])
        prefixes.append(combine(prefixes[start - 1], subtree) if start else prepend_prefix(subtree))
    return prefixes


@dataclasses.dataclass(frozen=True)
class BlockedScan:
    """A scan along axis 0 by `combine`, which takes single elements.

    If it `is_sequential`, its loops have carries, so they fuse into one kernel with the code around them. Otherwise
    each loop is a map, which becomes a kernel of its own with a block in each SIMD lane.
    """

    combine: Operator
    reverse: bool
    is_sequential: bool
    # A power of two. The code of the operator is emitted about twice for each element of a block.
    block_length: int

    def run(self, arrays: Leaves, level: int = 1) -> Leaves:
        """Reduce each block, scan the totals, and then complete each block from the prefix before it."""
        length = len(arrays[0])
        block_count, tail_length = divmod(length, self.block_length)
        whole_blocks = self._slice(arrays, 0, length - tail_length)
        blocks = [x.reshape(block_count, self.block_length, *x.shape[1:]) for x in whole_blocks]
        is_first, *totals = self._map_blocks(
            self._reduce_block, [jnp.ones(1, bool)], [jnp.zeros(block_count, bool)], blocks
        )
        if self.block_length**level < _MAX_REDUCTION and block_count >= _MIN_RECURSION_LENGTH:
            block_prefixes = self.run(totals, level + 1)
        else:
            block_prefixes = scan_in_parallel(jax.vmap(self.combine), totals, 0, self.reverse)
        completed = self._map_blocks(
            self._complete_block, self._slice(arrays, 0, 1), block_prefixes, blocks, block_prefixes, [is_first]
        )
        prefixes = [y.reshape(x.shape) for x, y in zip(whole_blocks, completed, strict=True)]
        if not tail_length:
            return prefixes
        (last_prefix,) = self._unstack(self._slice(block_prefixes, block_count - 1, block_count))
        tail = self._unstack(self._slice(arrays, length - tail_length, length))
        tail_prefixes = _scan_within_block(self.combine, functools.partial(self.combine, last_prefix), tail)
        return self._concatenate(prefixes, self._stack(tail_prefixes))

    def _reduce_block(self, is_first: Leaves, block: Leaves) -> Leaves:
        return [*is_first, *_reduce_balanced(self.combine, self._unstack(block))]

    def _complete_block(self, previous_prefix: Leaves, block: Leaves, last_prefix: Leaves, is_first: Leaves) -> Leaves:
        elements = self._unstack(block)

        def prepend_prefix(subtree: Leaves) -> Leaves:
            # The first block has no prefix. Its discarded combination is of elements 0 and 1, which the tree has too,
            # because any other might have an infinite derivative and so turn a zero cotangent into NaN.
            combined = self.combine(previous_prefix, _select(is_first[0], elements[1], subtree))
            return _select(is_first[0], subtree, combined)

        return self._stack([*_scan_within_block(self.combine, prepend_prefix, elements[:-1]), last_prefix])

    def _map_blocks(
        self, function: Callable[..., Leaves], initial: Leaves, delayed: Leaves, *operands: Leaves
    ) -> Leaves:
        """Stack `function(delayed[i - 1], *operands[i])` for each block `i`. `initial` has the one row for index -1."""
        block_count = len(delayed[0])
        if self.is_sequential:
            row_types = [get_slice_aval(block_count, typeof(x)) for x in delayed]
            carry = list(map(values.cast_like, self._unstack(initial)[0], row_types))
        else:
            carry, delayed = [], self._concatenate(initial, self._slice(delayed, 0, block_count - 1))
        leaves, structure = jax.tree.flatten((delayed, operands))
        # The gradient then saves only the operands, which are in memory anyway.
        body = jax.checkpoint(function, prevent_cse=False)

        def step(carry: Leaves, row: Leaves) -> tuple[Leaves, Leaves]:
            current, args = jax.tree.unflatten(structure, row)
            return (current, body(carry, *args)) if self.is_sequential else ([], body(current, *args))

        loop = Scan.trace(step, carry, leaves, block_count, reverse=self.reverse and self.is_sequential)
        return loop.replace(body=jaxprs.replace_debug_info(loop.body, _DEBUG_INFO)).bind()[len(carry) :]

    # These take and return elements in scan order. They mirror indices because `lax.rev` would copy the arrays.

    def _slice(self, arrays: Leaves, start: int, stop: int) -> Leaves:
        bounds = (len(arrays[0]) - stop, len(arrays[0]) - start) if self.reverse else (start, stop)
        return [lax.slice_in_dim(x, *bounds) for x in arrays]

    def _concatenate(self, first: Leaves, second: Leaves) -> Leaves:
        return [jnp.concatenate(self._order(pair)) for pair in zip(first, second, strict=True)]

    def _unstack(self, arrays: Leaves) -> list[Leaves]:
        return [list(element) for element in zip(*(self._order(jnp.unstack(x)) for x in arrays), strict=True)]

    def _stack(self, elements: Sequence[Leaves]) -> Leaves:
        return [jnp.stack(self._order(leaves)) for leaves in zip(*elements, strict=True)]

    def _order(self, parts: Sequence[Array]) -> Sequence[Array]:
        return parts[::-1] if self.reverse else parts
