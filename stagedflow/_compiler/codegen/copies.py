"""The loops that store arrays: several arrays in one loop, tiles of a dot, and transposed blocks."""

import itertools
from collections.abc import Sequence
from functools import partial

from stagedflow._compiler.codegen.arrays import Array, MemRef, ReadPattern, RegisterArray, iterate_indices
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.indices import Indices, create_lane_index
from stagedflow._compiler.loops.ir import Index, Operand, Operands
from stagedflow._compiler.loops.nests import LoopNest, emit_parallel_for
from stagedflow._compiler.tensor.ir import find_minor_axis

Copy = tuple[MemRef, Array]

# A long row of elements of at most this cost is unrolled, or the loop overhead would be as large as the work.
_MAX_UNROLLED_COST, _UNROLL_FACTOR = 8, 4
# A larger square of elements would not fit in the registers.
_MAX_TRANSPOSED_WIDTH = 8


def _select_nest(copies: Sequence[Copy], reads: ReadPattern, width: int) -> LoopNest:
    """`reads` combines the patterns of all sources and destinations."""
    destination, shape = copies[0][0], copies[0][0].shape
    if shape and reads.is_flattenable:
        shape = (*[1] * (len(shape) - 1), destination.size)
    if destination.is_varying or (axis := find_minor_axis(shape)) is None:
        return LoopNest(shape)
    is_cheap = axis not in reads.strided_axes and reads.cost <= _MAX_UNROLLED_COST and len(copies) == 1
    if shape[axis] < 2 * width:  # one vector, so that the body is not emitted again for a remainder
        width = shape[axis]
    elif is_cheap and width > 1 and shape[axis] >= 4 * _UNROLL_FACTOR * width:
        width *= _UNROLL_FACTOR
    return LoopNest(shape, axis, width)


def _transpose_vectors(builder: IRBuilder, rows: Operands) -> Operands:
    """Each round swaps the off-diagonal blocks of squares of one size."""
    width = len(rows)
    rows = [builder.emit_splat(row, width) for row in rows]
    for bit in (1 << i for i in reversed(range(width.bit_length() - 1))):
        low_lanes = tuple(width + lane - bit if lane & bit else lane for lane in range(width))
        high_lanes = tuple(width + lane if lane & bit else lane + bit for lane in range(width))
        for i in (i for i in range(width) if not i & bit):
            rows[i], rows[i + bit] = [
                builder.emit_pure("shuffle", rows[i].dtype, width, rows[i], rows[i + bit], attribute=lanes)
                for lanes in (low_lanes, high_lanes)
            ]
    return rows


def _try_copy_transposed(builder: IRBuilder, destination: MemRef, source: Array, width: int) -> bool:
    """Copy squares of elements through registers, if the source is contiguous along another axis than the last."""
    shape, column_axis = source.shape, find_minor_axis(source.shape)
    axes = [axis for axis, extent in enumerate(shape) if extent >= width and axis not in source.reads.strided_axes]
    if width < 4 or destination.is_varying or column_axis not in source.reads.strided_axes or not axes:
        return False
    if shape[column_axis] < width or column_axis in destination.reads.strided_axes:
        return False
    if destination.buffer in source.reads.buffers or source.reads.cost > _MAX_UNROLLED_COST:
        return False
    row_axis, lanes = axes[-1], create_lane_index(width)

    def copy_square(indices: Indices, row_start: int = 0, column_start: int = 0) -> None:
        def locate(row: Index, column: Index) -> Indices:
            offsets = {row_axis: row, column_axis: column}
            return tuple(i * width + offsets[axis] if axis in offsets else i for axis, i in enumerate(indices))

        vectors = [source.read(builder, locate(lanes + row_start, column_start + i)) for i in range(width)]
        for i, vector in enumerate(_transpose_vectors(builder, vectors)):
            destination.write(builder, locate(row_start + i, lanes + column_start), vector)

    # The squares at the end of an axis overlap those before them.
    def get_ranges(axis: int) -> list[tuple[int, int]]:
        return [(0, shape[axis] // width), *[(shape[axis] - width, 1)] * bool(shape[axis] % width)]

    for (row_start, row_count), (column_start, column_count) in itertools.product(
        get_ranges(row_axis), get_ranges(column_axis)
    ):
        counts = {row_axis: row_count, column_axis: column_count}
        nest = LoopNest(tuple(counts.get(axis, extent) for axis, extent in enumerate(shape)))
        emit_parallel_for(builder, nest, partial(copy_square, row_start=row_start, column_start=column_start))
    return True


def can_share_loop(first: Copy, second: Copy) -> bool:
    is_plain = lambda source: not isinstance(source, RegisterArray) and source.reads.tiled_source is None
    has_same_lanes = first[0].is_varying == second[0].is_varying
    return first[0].shape == second[0].shape and has_same_lanes and is_plain(first[1]) and is_plain(second[1])


def emit_copies(builder: IRBuilder, copies: Sequence[Copy], vector_width: int, mask: Operand | None) -> None:
    """Emit one loop for `copies`, which `can_share_loop`. At each index it reads all sources before it writes."""
    (destination, source), *other_copies = copies
    mask = mask if destination.is_varying else None

    def copy_elements(indices: Indices) -> None:
        elements = [array.read(builder, indices) for _, array in copies]
        for (view, _), element in zip(copies, elements, strict=True):
            view.write(builder, indices, element, mask)

    def copy_tile(tile: list[Indices], state: Operands) -> Operands:
        assert tiled is not None
        tiled.prepare_tile(builder, tile)
        for indices in tile:
            copy_elements(indices)
        return state

    if (tiled := source.reads.tiled_source) is not None:
        tiled.nest.emit_fold(builder, copy_tile, [])
    elif isinstance(source, RegisterArray):
        for indices in iterate_indices(source.shape):
            copy_elements(indices)
    elif other_copies or not _try_copy_transposed(
        builder, destination, source, min(vector_width, _MAX_TRANSPOSED_WIDTH)
    ):
        reads = ReadPattern.combine([array.reads for copy in copies for array in copy], 0)
        nest = LoopNest(source.shape) if builder.thread_count > 1 else _select_nest(copies, reads, vector_width)
        emit_parallel_for(builder, nest, copy_elements, reads.cost)
