"""`dot_general`, as an accumulation of products."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from stagedflow._compiler.codegen.accumulation import Accumulation, Reduction
from stagedflow._compiler.codegen.arrays import (
    Array,
    LazyArray,
    ReadPattern,
    RegisterArray,
    SplatArray,
    get_row_major_strided_axes,
    iterate_indices,
)
from stagedflow._compiler.codegen.emitter import KernelEmitter, Rule
from stagedflow._compiler.codegen.reduction_tiling import emit_reduction, get_strided_axes, should_unroll
from stagedflow._compiler.codegen.tensor_cores import emit_tensor_core_dot, suits_tensor_cores
from stagedflow._compiler.loops.arithmetic import emit_arithmetic, get_identity
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.conversions import emit_convert
from stagedflow._compiler.loops.indices import Indices, as_index, emit_index_value
from stagedflow._compiler.loops.ir import F32, AffineIndex, Index, Operand, create_constant
from stagedflow._compiler.tensor.ir import Op, Shape, Value, is_float, is_half
from stagedflow._compiler.tensor.operations import (
    FUSED_EPILOGUE,
    PANEL_WIDTH,
    get_contracted_extents,
    get_dot_axes,
    get_dot_dimensions,
)

# A dot of up to this many terms rounds like `sum(a * b)`. In two or three dimensions, a squared distance that is
# expanded as `sum(x * x) - 2 * x @ y + sum(y * y)` is then exactly zero for `y == x`.
_MAX_UNFUSED_TERMS = 3


def _get_accumulator_dtype(dot: Op) -> np.dtype:
    """Return the widest of the types of `dot`'s result and operands, where any float is wider than any integer."""
    dtypes = [value.dtype for value in (*dot.results, *dot.operands)]
    widest = max(dtypes, key=lambda dtype: (is_float(dtype), dtype.itemsize))
    return F32 if is_half(widest) else widest


def _get_free_result_axes(dot: Op) -> tuple[Shape, ...]:
    return tuple(
        tuple(axes[i] for i in get_dot_dimensions(dot, side)[2]) for side, axes in enumerate(get_dot_axes(dot))
    )


def _emit_dot(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    builder, result, arrays = emitter.builder, op.results[0], [emitter[value] for value in op.operands]
    dtype, is_varying = _get_accumulator_dtype(op), any(array.is_varying for array in arrays)
    operand_axes, extents = get_dot_axes(op), get_contracted_extents(op)

    def emit_step(accumulator: Operand, result_indices: Indices, term_indices: Indices) -> Operand:
        indices = (*result_indices, *term_indices)
        a, b = (
            emit_convert(builder, array.read(builder, tuple(indices[axis] for axis in axes)), dtype)
            for array, axes in zip(arrays, operand_axes, strict=True)
        )
        if is_float(dtype) and accumulator.constant != 0 and math.prod(extents) > _MAX_UNFUSED_TERMS:
            return emit_arithmetic(builder, "fma", a, b, accumulator)
        return emit_arithmetic(builder, "add", accumulator, emit_arithmetic(builder, "multiply", a, b))

    def emit_epilogue(total: Operand) -> Operand:
        return emit_convert(builder, total, result.dtype)

    def emit_unrolled(result_indices: Indices) -> Operand:
        total = get_identity("add", dtype)
        for term_indices in iterate_indices(extents):
            total = emit_step(total, result_indices, term_indices)
        return emit_epilogue(total)

    if not all(extents):
        return [SplatArray.create(result.shape, emit_epilogue(create_constant(0, dtype)))]
    if should_unroll(emitter, op, extents, is_varying):
        return [RegisterArray.tabulate(result, emit_unrolled)]
    arrays = [emitter.make_indexable(array) for array in arrays]
    if emitter.uses_tensor_cores and builder.thread_count > 1 and suits_tensor_cores(op, builder.module.block_count):
        return [emit_tensor_core_dot(emitter, op, arrays)]
    pairs = zip(arrays, operand_axes, strict=True)
    strided_axes = {axes[axis] for array, axes in pairs for axis in get_strided_axes(array, "add", dtype)}
    accumulation = Accumulation(builder, "add", dtype, emit_step, extents).with_order_of(op)
    reads, (panel_width,) = ReadPattern.combine([x.reads for x in arrays], 0), op.attributes.get(PANEL_WIDTH, (None,))
    reduction = Reduction(
        result,
        accumulation,
        is_varying,
        strided_axes,
        reads.cost,
        emit_epilogue,
        _get_free_result_axes(op),
        panel_width,
    )
    return [emit_reduction(emitter, reduction, reads if FUSED_EPILOGUE in op.attributes else None)]


def _locate_column(builder: IRBuilder, column: Index, panel_width: int) -> tuple[Index, Index]:
    """Return the panel that has `column`, and the column's index in it."""
    column = AffineIndex() + column
    first_panel, offset = divmod(column.constant, panel_width)
    is_in_one_panel = column.lane_stride in (0, 1) and offset + column.width <= panel_width
    if is_in_one_panel and all(x.width == 1 and n % panel_width == 0 for x, n in column.terms):
        panel = AffineIndex(first_panel, tuple((x, n // panel_width) for x, n in column.terms))
        return panel, dataclasses.replace(column, constant=offset, terms=())
    value = emit_index_value(builder, column)
    return as_index(emit_arithmetic(builder, "divide", value, panel_width)), as_index(
        emit_arithmetic(builder, "remainder", value, panel_width)
    )


def _emit_pack(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    """Not in StableHLO: the same array, stored as panels of a few columns, each of which is contiguous."""
    builder, result, (width,) = emitter.builder, op.results[0], op.attributes[PANEL_WIDTH]
    source, (*rows, column_count) = emitter[op.operands[0]], result.shape
    read_source = lambda indices: source.read(builder, (*indices[1:-1], indices[0] * width + indices[-1]))
    panel_type = Value((column_count // width, *rows, width), result.dtype)
    strided_axes = frozenset([0, *(axis + 1 for axis in source.reads.strided_axes)])
    reads = ReadPattern(source.reads.buffers, source.reads.buffers, strided_axes, False, source.reads.cost)
    panels = emitter.copy_to_scratch(LazyArray.create(panel_type, False, reads, read_source))

    def read_element(indices: Indices) -> Operand:
        panel, offset = _locate_column(builder, indices[-1], width)
        return panels.read(builder, (panel, *indices[:-1], offset))

    reads = ReadPattern(panels.reads.buffers, panels.reads.buffers, get_row_major_strided_axes(result.shape), False)
    return [LazyArray.create(result, False, reads, read_element)]


RULES: dict[str, Rule] = {"dot_general": _emit_dot, "pack": _emit_pack}
