"""Matrix products on a GPU's tensor cores, whose operands are rounded to TF32.

A warp multiplies fragments of 16 columns by 8 rows. The right operand is the larger fragment, since it is usually a
weight that stays in registers.
"""

from collections.abc import Sequence

from stagedflow._compiler.codegen.arrays import Array, MemRef
from stagedflow._compiler.codegen.emitter import KernelEmitter
from stagedflow._compiler.loops.arithmetic import emit_arithmetic
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.chunks import Chunk, Element, emit_chunk_loop, emit_quotient
from stagedflow._compiler.loops.conversions import emit_select, encode_bits
from stagedflow._compiler.loops.indices import Indices, as_index
from stagedflow._compiler.loops.ir import BLOCK_INDEX, F32, THREAD_INDEX, U32, Index, Operand, Operands, create_constant
from stagedflow._compiler.loops.nests import emit_chunk_for_each, emit_tiled_loop
from stagedflow._compiler.tensor.ir import Op
from stagedflow._compiler.tensor.operations import ALLOWS_TF32, FIXED_ORDER, get_contracted_extents, get_dot_axes

_ROWS, _COLUMNS, _TERMS, _WARP_SIZE = 8, 16, 8, 32
# Rows of the staged operand are this much longer, so that the lanes of a warp read different banks of shared memory.
_ROW_PADDING = 4
_MAX_UNROLLED_FRAGMENTS, _FRAGMENT_BATCH_LENGTH = 32, 4
_HALF_OF_LAST_BIT = 1 << 12


def suits_tensor_cores(dot: Op, block_count: int) -> bool:
    """Whether `dot` may round to TF32, and each block's rows of it consist of whole fragments."""
    if dot.name != "dot_general" or ALLOWS_TF32 not in dot.attributes or FIXED_ORDER in dot.attributes:
        return False
    values = (*dot.operands, *dot.results)
    if any(x.dtype != F32 or len(x.shape) != 2 or not x.size for x in values) or len(get_contracted_extents(dot)) != 1:
        return False
    extents = (*dot.results[0].shape, *get_contracted_extents(dot))
    return not any(n % size for n, size in zip(extents, (_ROWS * block_count, _COLUMNS, _TERMS), strict=True))


def _round_to_tf32(builder: IRBuilder, x: Operand) -> Operand:
    """A tensor core ignores the 13 lowest bits."""
    bits = encode_bits(builder, x)
    rounded = emit_arithmetic(builder, "add", bits, _HALF_OF_LAST_BIT)
    return emit_select(builder, emit_arithmetic(builder, "is_finite", x), rounded, bits)


def emit_tensor_core_dot(emitter: KernelEmitter, dot: Op, operands: Sequence[Array]) -> Array:
    builder, module = emitter.builder, emitter.builder.module
    (row_count, column_count), (term_count,) = dot.results[0].shape, get_contracted_extents(dot)
    local_row_count, thread = row_count // module.block_count, as_index(THREAD_INDEX)
    first_row = as_index(BLOCK_INDEX) * local_row_count if module.block_count > 1 else 0

    def read_operand(side: int, indices: Indices) -> Operand:
        element = operands[side].read(builder, tuple(indices[axis] for axis in get_dot_axes(dot)[side]))
        return _round_to_tf32(builder, element)

    staged = emitter.allocate_per_block((local_row_count, term_count + _ROW_PADDING), U32)
    destination, rows = (
        emitter.allocate(dot.results[0].shape, F32, False),
        Chunk.create((row_count, term_count), module.block_count),
    )

    def stage_element(element: Element) -> None:
        row, term = element.indices
        staged.write(
            builder, (emit_quotient(builder, element.local_index, term_count), term), read_operand(0, (row, 0, term))
        )

    emit_chunk_for_each(builder, rows, stage_element, operands[0].reads.cost)
    own_rows = MemRef.create((local_row_count, column_count), False, destination.buffer, first_row * column_count)
    # PTX assigns the elements of a fragment by these two parts of the lane index.
    quad, member = emit_quotient(builder, thread, 4, _WARP_SIZE // 4), emit_quotient(builder, thread, 1, 4)

    def emit_fragments(fragments: list[Element], exists: Operand, fraction: float, state: Operands) -> Operands:
        origins = [(row * _ROWS, column * _COLUMNS) for (row, column), _ in fragments]

        def add_terms(start: Index, length: int, totals: Operands) -> Operands:
            for offset in range(0, length, _TERMS):
                terms, previous, totals = [start + member + (offset + i) for i in (0, 4)], totals, []
                for i, (row, column) in enumerate(origins):
                    right = [read_operand(1, (0, column + quad + j, term)) for term in terms for j in (0, 8)]
                    left = [staged.read(builder, (row + quad, term)) for term in terms]
                    accumulator = previous[4 * i : 4 * i + 4]
                    totals += builder.emit_collective("warp_matmul", accumulator, *right, *left, *accumulator)
            return totals

        def emit_batch() -> Operands:
            step = min(term_count, _TERMS * _MAX_UNROLLED_FRAGMENTS // len(origins) // _TERMS * _TERMS)
            totals = emit_tiled_loop(builder, term_count, step, [create_constant(0, F32)] * 4 * len(origins), add_terms)
            indices = (
                (row + member * 2 + i, column + quad + j) for row, column in origins for j in (0, 8) for i in (0, 1)
            )
            for index, total in zip(indices, totals, strict=True):
                own_rows.write(builder, index, total)
            return state

        return builder.emit_if(exists, emit_batch, state, fraction)

    grid = Chunk.create((local_row_count // _ROWS, column_count // _COLUMNS))
    warp, warp_count = emit_quotient(builder, thread, _WARP_SIZE), module.block_size // _WARP_SIZE
    with builder.enter_divergent_region():
        max_unroll = _MAX_UNROLLED_FRAGMENTS * _TERMS // term_count
        emit_chunk_loop(builder, grid, warp, warp_count, [], emit_fragments, _FRAGMENT_BATCH_LENGTH, max_unroll)
    return destination
