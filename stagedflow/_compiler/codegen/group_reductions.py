"""Reductions and dots by a group of GPU threads.

Partial sums are combined by shuffles within a warp, through shared memory within a block, and through global memory
between blocks. No atomic operation is used, so the order of a sum is the same in every run.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from functools import partial

from stagedflow._compiler.codegen.accumulation import MAX_SEQUENTIAL_TERMS, Accumulation, Reduction
from stagedflow._compiler.codegen.arrays import Array, MemRef, RegisterArray, iterate_indices
from stagedflow._compiler.codegen.emitter import KernelEmitter
from stagedflow._compiler.loops.arithmetic import emit_arithmetic, get_identity
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.chunks import Chunk, Element, emit_chunk_loop, emit_quotient
from stagedflow._compiler.loops.conversions import decode_bits, emit_convert, encode_bits
from stagedflow._compiler.loops.indices import Indices, as_index, emit_index_value
from stagedflow._compiler.loops.ir import (
    BLOCK_INDEX,
    BOOL,
    THREAD_INDEX,
    U32,
    Index,
    Operand,
    Operands,
    create_constant,
)
from stagedflow._compiler.loops.nests import emit_chunk_for_each, get_max_unroll
from stagedflow._compiler.tensor.ir import find_minor_axis
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS

# Every warp computes up to this many results for itself, which spares the barrier that would publish them.
_MAX_REPLICATED_RESULTS = 4
# A thread that shares a result with others accumulates at least this many terms, and at most this many.
_MIN_TERMS_PER_THREAD, _MAX_TERMS_PER_THREAD = 4, 4096
# This many consecutive threads use all of a 32-byte memory sector.
_THREADS_PER_SECTOR = 8
# Terms that are added to each other before they are added to the total, and results that share their loads.
_TERM_BATCH_LENGTH, _RESULT_BATCH_LENGTH = 8, 4
# The blocks divide the terms if each then has this many of every result, and the results are too few to divide.
_MIN_TERMS_PER_BLOCK = 32

_StoreResult = Callable[[Indices, Operand], None]
_THREAD = as_index(THREAD_INDEX)


def _round_down_to_power_of_two(count: int) -> int:
    return 1 << max(1, count).bit_length() - 1


def _emit_shuffle(builder: IRBuilder, x: Operand, source_lane: Operand) -> Operand:
    """A shuffle moves 32 bits."""
    bits = encode_bits(builder, x)
    shuffled = create_constant(0, bits.dtype)
    for shift in range(0, 8 * bits.dtype.itemsize, 32):
        word = emit_convert(builder, builder.emit_elementwise("lshr", bits, shift) if shift else bits, U32)
        word = emit_convert(builder, builder.emit_collective("warp_shuffle", [word], word, source_lane)[0], bits.dtype)
        shuffled = emit_arithmetic(
            builder, "or", shuffled, builder.emit_elementwise("shl", word, shift) if shift else word
        )
    return decode_bits(builder, shuffled, x.dtype)


def _list_distances(low: int, high: int) -> list[int]:
    """Return the powers of two from `low` up to but not including `high`, the greatest first."""
    return [1 << bit for bit in reversed(range(low.bit_length() - 1, high.bit_length() - 1))]


@dataclasses.dataclass(frozen=True)
class _BlockReduction:
    """The part of `reduction` that has the terms in one block's chunk."""

    emitter: KernelEmitter
    reduction: Reduction
    terms: Chunk

    @property
    def _accumulation(self) -> Accumulation:
        return self.reduction.accumulation

    def _get_identities(self, count: int) -> Operands:
        return [get_identity(self._accumulation.name, self._accumulation.dtype)] * count

    def _combine_lanes(self, values: Operands, distances: Iterable[int]) -> Operands:
        """Combine the lanes whose indices differ in the bits `distances`. Each of them gets the total."""
        builder = self.emitter.builder
        lane = emit_index_value(builder, emit_quotient(builder, _THREAD, 1, self.emitter.target.warp_size), U32)
        for distance in distances:
            partner = emit_arithmetic(builder, "xor", lane, distance)
            values = [self._accumulation.combine(x, _emit_shuffle(builder, x, partner)) for x in values]
        return values

    def _accumulate_terms(self, results: list[Indices], start: Index, stride: int, max_unroll: int) -> Operands:
        """Return a partial sum of each of `results`, from every `stride`-th term."""
        builder, accumulation = self.emitter.builder, self._accumulation
        if accumulation.has_fixed_order and stride == 1:
            return accumulation.emit_results(results, 1)

        def emit_terms(terms: list[Element], exists: Operand, fraction: float, totals: Operands) -> Operands:
            def emit_batch() -> Operands:
                sums = totals if accumulation.has_fixed_order else self._get_identities(len(results))
                for term in terms:
                    sums = [accumulation.emit_step(x, i, term.indices) for x, i in zip(sums, results, strict=True)]
                return sums if accumulation.has_fixed_order else list(map(accumulation.combine, totals, sums))

            return builder.emit_if(exists, emit_batch, totals, fraction)

        initial, batch_length = self._get_identities(len(results)), min(_TERM_BATCH_LENGTH, max(1, max_unroll))
        return emit_chunk_loop(builder, self.terms, start, stride, initial, emit_terms, batch_length, max_unroll)

    def _store_from_first_lanes(self, lane_mask: int, exists: Operand, store: Callable[[], None]) -> None:
        builder = self.emitter.builder

        def emit_stores() -> Operands:
            store()
            return []

        if lane_mask:
            is_first = emit_arithmetic(builder, "EQ", emit_arithmetic(builder, "and", THREAD_INDEX, lane_mask), 0)
            exists = emit_arithmetic(builder, "and", exists, is_first)
        builder.emit_if(exists, emit_stores, [])

    def emit_in_registers(self) -> Operands:
        """Return all results, with the same bits in every thread of the block."""
        builder, warp_size = self.emitter.builder, self.emitter.target.warp_size
        results: list[Indices] = list(iterate_indices(self.reduction.result.shape))
        stride = builder.module.block_size if self.terms.size > _MIN_TERMS_PER_THREAD * warp_size else warp_size
        start = _THREAD if stride == builder.module.block_size else emit_quotient(builder, _THREAD, 1, stride)
        with builder.enter_divergent_region():
            totals = self._accumulate_terms(
                results, start, stride, get_max_unroll(self.reduction.term_cost) // len(results)
            )
            totals = self._combine_lanes(totals, _list_distances(1, min(warp_size, 2 * self.terms.size - 1)))
        if (warp_count := stride // warp_size) > 1:
            partials = self.emitter.allocate_per_block((len(results), warp_count), self._accumulation.dtype)

            def store_partials() -> None:
                for i, total in enumerate(totals):
                    partials.write(builder, (i, emit_quotient(builder, _THREAD, warp_size)), total)

            with builder.enter_divergent_region():
                self._store_from_first_lanes(warp_size - 1, create_constant(1, BOOL), store_partials)
            with builder.enter_divergent_region():
                warp = emit_quotient(builder, _THREAD, 1, warp_count)
                totals = [partials.read(builder, (i, warp)) for i in range(len(results))]
                totals = self._combine_lanes(totals, _list_distances(1, warp_count))
        return [_emit_shuffle(builder, total, create_constant(0, U32)) for total in totals]

    def _select_partial_count(self, results: Chunk, has_contiguous_terms: bool) -> int:
        """Return the number of threads that share a result."""
        accumulation, block_size, term_count = (
            self._accumulation,
            self.emitter.builder.module.block_size,
            self.terms.size,
        )
        count = max(block_size // results.size, _THREADS_PER_SECTOR * has_contiguous_terms)
        count = max(min(count, term_count // _MIN_TERMS_PER_THREAD), 2 * term_count // _MAX_TERMS_PER_THREAD)
        if not accumulation.has_fixed_order:
            return _round_down_to_power_of_two(min(count, block_size))
        axis, width = accumulation.vector_axis, accumulation.vector_width
        is_regular = axis is not None and accumulation.extents[axis] % width == 0
        return width if count > 2 and is_regular and term_count <= width * MAX_SEQUENTIAL_TERMS else 1

    def emit_stores(self, results: Chunk, store_result: _StoreResult) -> None:
        """Compute the block's chunk of `results`, and have one thread store each."""
        builder, reduction, accumulation = self.emitter.builder, self.reduction, self._accumulation
        block_size, warp_size = builder.module.block_size, self.emitter.target.warp_size
        has_contiguous_results = find_minor_axis(results.shape) not in reduction.strided_axes
        has_contiguous_terms = find_minor_axis(results.shape + accumulation.extents) not in reduction.strided_axes
        partial_count = self._select_partial_count(results, has_contiguous_terms and not has_contiguous_results)
        # Threads that share a result are `distance` apart, so that those of a warp read adjacent elements.
        result_stride = block_size // partial_count
        distance = result_stride if has_contiguous_results and not accumulation.has_fixed_order else 1
        first_term = emit_quotient(builder, _THREAD, distance, partial_count)
        first_result = emit_quotient(builder, _THREAD, partial_count if distance == 1 else 1, result_stride)
        first_result = _THREAD if partial_count == 1 else first_result
        distances = _list_distances(distance, min(warp_size, distance * partial_count))
        warp_count = partial_count >> len(distances)
        partials = (
            self.emitter.allocate_per_block((warp_count, results.size), accumulation.dtype) if warp_count > 1 else None
        )
        max_unroll, term_count = 2 * get_max_unroll(reduction.term_cost), math.ceil(self.terms.size / partial_count)
        max_unroll = min(max_unroll, get_max_unroll(0))

        def emit_results(elements: list[Element], exists: Operand, fraction: float, state: Operands) -> Operands:
            def store_totals() -> None:
                for (indices, local_index), total in zip(elements, totals, strict=True):
                    if partials is None:
                        store_result(indices, total)
                    else:
                        warp = emit_quotient(builder, _THREAD, max(warp_size, distance), warp_count)
                        partials.write(builder, (warp, local_index), total)

            indices = [element.indices for element in elements]
            accumulate = lambda: self._accumulate_terms(indices, first_term, partial_count, max_unroll // len(elements))
            totals = builder.emit_if(exists, accumulate, self._get_identities(len(elements)), fraction)
            totals = self._combine_lanes(totals, distances)
            self._store_from_first_lanes(sum(distances), exists, store_totals)
            return state

        def add_partials(element: Element) -> None:
            assert partials is not None
            sums = [partials.read(builder, (warp, element.local_index)) for warp in range(warp_count)]
            store_result(element.indices, accumulation.combine_partial_sums(sums))

        batch_length = max(1, min(_RESULT_BATCH_LENGTH, max_unroll // _TERM_BATCH_LENGTH))
        with builder.enter_divergent_region():
            emit_chunk_loop(
                builder, results, first_result, result_stride, [], emit_results, batch_length, max_unroll // term_count
            )
        if partials is not None:
            emit_chunk_for_each(builder, results, add_partials, 2 * warp_count)


def _reduce_each_block(emitter: KernelEmitter, reduction: Reduction) -> Reduction:
    """Store the partial sums of each block's terms, and return the reduction of those."""
    builder, accumulation, shape = emitter.builder, reduction.accumulation, reduction.result.shape
    block_count, size = builder.module.block_count, reduction.result.size
    partials = emitter.allocate((block_count, *shape), accumulation.dtype, False)
    own = MemRef.create(shape, False, partials.buffer, as_index(BLOCK_INDEX) * size)
    block = _BlockReduction(emitter, reduction, Chunk.create(accumulation.extents, block_count))
    if size <= _MAX_REPLICATED_RESULTS:
        emitter.emit_copy(own, RegisterArray.create(own, block.emit_in_registers()))
    else:
        block.emit_stores(Chunk.create(shape), lambda indices, total: own.write(builder, indices, total))
    add_partial = lambda total, indices, term: accumulation.combine(total, partials.read(builder, (*term, *indices)))
    over_blocks = dataclasses.replace(accumulation, emit_step=add_partial, extents=(block_count,))
    return Reduction(reduction.result, over_blocks, False, {len(shape)}, 0, reduction.emit_epilogue)


def emit_group_reduction(emitter: KernelEmitter, reduction: Reduction) -> Array:
    builder, result, block_count = emitter.builder, reduction.result, emitter.builder.module.block_count
    has_fixed_order, term_count = reduction.accumulation.has_fixed_order, math.prod(reduction.accumulation.extents)
    has_many_terms = term_count >= max(_MIN_TERMS_PER_BLOCK * block_count, result.size)
    if block_count > 1 and has_many_terms and result.size < _MIN_TERMS_PER_BLOCK * block_count and not has_fixed_order:
        reduction = _reduce_each_block(emitter, reduction)
    block = _BlockReduction(emitter, reduction, Chunk.create(reduction.accumulation.extents))
    if result.size <= _MAX_REPLICATED_RESULTS and not has_fixed_order:
        return RegisterArray.create(result, list(map(reduction.emit_epilogue, block.emit_in_registers())))
    # Every thread loads a small result into its registers, so each block computes all of it.
    is_small = result.size <= MAX_REGISTER_ELEMENTS
    destination = (emitter.allocate_per_block if is_small else partial(emitter.allocate, is_varying=False))(
        result.shape, result.dtype
    )
    store_result = lambda indices, total: destination.write(builder, indices, reduction.emit_epilogue(total))
    block.emit_stores(Chunk.create(result.shape, 1 if is_small else block_count), store_result)
    return destination
