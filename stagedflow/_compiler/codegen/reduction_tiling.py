"""The loop nest around an accumulation: its vector axis and register tile."""

import dataclasses
import math
from functools import partial

import numpy as np

from stagedflow._compiler.codegen.accumulation import (
    MIN_INTERLEAVED_LENGTH,
    Accumulation,
    Reduction,
    is_order_dependent,
)
from stagedflow._compiler.codegen.arrays import (
    Array,
    LazyArray,
    ReadPattern,
    RegisterArray,
    TiledArray,
    get_row_major_strided_axes,
    iterate_indices,
)
from stagedflow._compiler.codegen.emitter import KernelEmitter
from stagedflow._compiler.codegen.group_reductions import emit_group_reduction
from stagedflow._compiler.loops.indices import Indices, get_width
from stagedflow._compiler.loops.ir import Operands
from stagedflow._compiler.loops.nests import LoopNest
from stagedflow._compiler.tensor.ir import Op, Shape, find_minor_axis, is_half
from stagedflow._compiler.tensor.operations import FIXED_ORDER
from stagedflow._compiler.tensor.storage import ACCUMULATOR_COUNT, REGISTER_TILE_ROWS, count_tile_vectors

# Up to this many terms in all are emitted with no loop.
_MAX_UNROLLED_TERMS = 128
# A term of this many instructions hides the latency of an addition without other accumulators.
_MIN_COSTLY_TERM = 8
# A tile of few results splits a sum of at least this many terms among several accumulators.
_MIN_INTERLEAVED_TERMS = 16
# The horizontal sum takes much of the time of a sum of up to this many vectors, unless many results share it.
_MAX_SHORT_SUM_VECTORS = 32
# Each thread of a group repeats a reduction of up to this many terms in all.
_MAX_REPLICATED_TERMS = 18
# CPU threads may divide a reduction of this many terms.
_MIN_PARALLEL_TERMS = 2048


def get_strided_axes(array: Array, name: str, dtype: np.dtype) -> frozenset[int]:
    """Return the axes of `array` to avoid vectorizing along, in a reduction by `name` that accumulates in `dtype`."""
    return get_row_major_strided_axes(array.shape) if is_order_dependent(name, dtype) else array.reads.strided_axes


def should_unroll(emitter: KernelEmitter, op: Op, extents: Shape, is_varying: bool) -> bool:
    """Whether `op`, with a term for each index of `extents`, is emitted with no loop."""
    result, term_count = op.results[0], math.prod(extents)
    if not result.size:
        return True
    # A loop would add these terms in another order or type.
    if FIXED_ORDER in op.attributes and (term_count >= MIN_INTERLEAVED_LENGTH or is_half(result.dtype)):
        return False
    if is_varying and emitter.fits_in_registers(result.shape, True) and term_count * result.size <= _MAX_UNROLLED_TERMS:
        return True
    return all(emitter.fits_in_registers(value.shape, is_varying) for value in (result, *op.operands))


def _select_vector_axis(reduction: Reduction, width: int) -> int | None:
    accumulation, rank = reduction.accumulation, len(reduction.result.shape)
    extents = (*reduction.result.shape, *accumulation.extents)

    def rank_axis(axis: int) -> tuple[int, ...]:
        return axis not in reduction.strided_axes and extents[axis] > 1, min(extents[axis], width), axis < rank, axis

    is_legal = lambda axis: axis < rank or not accumulation.has_fixed_order or axis - rank == accumulation.vector_axis
    return max(filter(is_legal, range(len(extents))), key=rank_axis, default=None)


def _round_down_to_power_of_two(count: int) -> int:
    return 1 << max(1, count).bit_length() - 1


def _find_shared_rows(reduction: Reduction, vector_axis: int | None) -> int | None:
    """Return the result's axis along which a matrix product multiplies the same vectors."""
    shape = reduction.result.shape
    if not any(vector_axis in axes for axes in reduction.free_axes):
        return None
    other_axes = (axis for axes in reduction.free_axes if vector_axis not in axes for axis in axes)
    return max((axis for axis in other_axes if shape[axis] > 1), key=lambda axis: (shape[axis], axis), default=None)


def _interleave_terms(accumulation: Accumulation, spare_factor: int) -> Accumulation:
    """Use `spare_factor` times as many accumulators, for a tile that has too few to hide the latency of an addition."""
    axis, count = find_minor_axis(accumulation.extents), min(4, _round_down_to_power_of_two(spare_factor))
    if (
        axis is None
        or count == 1
        or accumulation.extents[axis] < _MIN_INTERLEAVED_TERMS
        or accumulation.has_fixed_order
    ):
        return accumulation
    return dataclasses.replace(accumulation, vector_axis=axis, vector_width=count, is_scalarized=True)


def _select_register_tile(emitter: KernelEmitter, reduction: Reduction) -> tuple[Accumulation, LoopNest, int]:
    """Return the vectorized accumulation, the loop nest over the result, and how many results fit in a tile."""
    accumulation, shape = reduction.accumulation, reduction.result.shape
    width = emitter.get_vector_width(accumulation.dtype)
    axis = None if reduction.is_varying or width == 1 else _select_vector_axis(reduction, width)
    row_count = ACCUMULATOR_COUNT if reduction.term_cost < _MIN_COSTLY_TERM else 1
    if axis is not None and axis >= len(shape) and accumulation.is_scalarized:
        accumulation, axis = dataclasses.replace(accumulation, is_scalarized=False), None
    elif accumulation.is_scalarized:
        row_count = 1
    row_axis = shared_axis = _find_shared_rows(reduction, axis)
    if row_axis is None:
        row_axis = find_minor_axis(tuple(1 if i == axis else extent for i, extent in enumerate(shape)))
    if axis is not None:
        available = (*shape, *accumulation.extents)[axis] // width
        is_term_axis, is_tiled = axis >= len(shape), row_count > 1
        has_many_short_sums = available <= _MAX_SHORT_SUM_VECTORS and reduction.result.size >= ACCUMULATOR_COUNT
        rows = 1 if row_axis is None else shape[row_axis] if shared_axis is not None else 2
        if is_term_axis and is_order_dependent(accumulation.name, accumulation.dtype):
            # It sets the order, and so must not depend on the term's cost.
            max_vectors = 1 if has_many_short_sums else ACCUMULATOR_COUNT // 2
        elif (is_term_axis and has_many_short_sums) or not is_tiled:
            max_vectors = 1
        elif is_term_axis:
            max_vectors = row_count // 2
        else:
            max_vectors = count_tile_vectors(rows, emitter.target.register_count)
            row_count = max_vectors * REGISTER_TILE_ROWS if rows >= REGISTER_TILE_ROWS - 1 else row_count
        vector_count = _round_down_to_power_of_two(min(max_vectors, available))
        width, row_count = width * vector_count, max(1, row_count // vector_count)
        if is_term_axis:
            accumulation = dataclasses.replace(accumulation, vector_axis=axis - len(shape), vector_width=width)
            axis = None
        elif reduction.free_axes and reduction.panel_width is None:
            accumulation = _interleave_terms(accumulation, ACCUMULATOR_COUNT // (vector_count * rows))
    if reduction.is_varying:
        row_count = max(1, row_count * width // max(emitter.lanes.width, width))
    balanced_rows = 1 if row_axis is None else -(-shape[row_axis] // -(-shape[row_axis] // row_count))
    is_paneled = reduction.panel_width is not None and axis == find_minor_axis(shape)
    width = min(width, reduction.panel_width or width) if is_paneled else width
    # LLVM carries a long vector around a loop as scalars, unless its width is a power of two.
    nest = LoopNest(shape, axis, width, row_axis, balanced_rows, is_idempotent=True, is_parallel=True)
    return accumulation, dataclasses.replace(nest, is_column_major=is_paneled), row_count


def emit_reduction(emitter: KernelEmitter, reduction: Reduction, operand_reads: ReadPattern | None = None) -> Array:
    """Given the `operand_reads` of all terms, the result may be lazy, to be computed in the loop that stores it."""
    builder, result = emitter.builder, reduction.result
    if builder.thread_count > 1 and result.size * math.prod(reduction.accumulation.extents) > _MAX_REPLICATED_TERMS:
        return emit_group_reduction(emitter, reduction)
    accumulation, nest, tile_size = _select_register_tile(emitter, reduction)

    # With hardly a loop over the result, threads can divide only the terms.
    divides_terms = emitter.has_cpu_threads and math.prod(accumulation.extents) >= _MIN_PARALLEL_TERMS
    divides_terms &= result.size < 2 * tile_size * (1 if nest.vector_axis is None else nest.vector_width)
    allocate_partials = partial(emitter.allocate, dtype=accumulation.dtype, is_varying=False) if divides_terms else None

    def emit_tile(tile: list[Indices]) -> Operands:
        width = emitter.lanes.width if reduction.is_varying else get_width(*tile[0])
        return list(map(reduction.emit_epilogue, accumulation.emit_results(tile, width, allocate_partials)))

    if nest.vector_axis is None and result.size <= tile_size:
        return RegisterArray.create(result, emit_tile(list(iterate_indices(result.shape))))
    nest = dataclasses.replace(nest, is_parallel=not divides_terms)
    may_be_lazy = nest.vector_axis is not None and emitter.lanes.width == 1 and not (nest.has_overlap or divides_terms)
    if operand_reads is not None and may_be_lazy:
        tiled, buffers = TiledArray(nest, emit_tile), operand_reads.buffers
        reads = ReadPattern(buffers, buffers, get_row_major_strided_axes(result.shape), False, 0, tiled)
        return LazyArray.create(result, False, reads, partial(tiled.read, builder))
    destination = emitter.allocate(result.shape, result.dtype, reduction.is_varying)

    def store_tile(tile: list[Indices], state: Operands) -> Operands:
        for indices, element in zip(tile, emit_tile(tile), strict=True):
            destination.write(builder, indices, element)
        return state

    nest.emit_fold(builder, store_tile, [])
    return destination
