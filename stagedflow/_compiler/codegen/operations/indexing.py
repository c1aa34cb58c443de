"""Reads and writes at dynamic indices. Every index is clamped before it is used, also in an inactive lane."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence

from stagedflow._compiler.codegen.arrays import Array, LazyArray, MemRef, ReadPattern, RegisterArray, iterate_indices
from stagedflow._compiler.codegen.emitter import KernelEmitter, Rule
from stagedflow._compiler.codegen.operations.shapes import create_slice
from stagedflow._compiler.codegen.prefetching import prefetch_later_slice
from stagedflow._compiler.errors import UnsupportedError
from stagedflow._compiler.loops.arithmetic import emit_arithmetic
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.conversions import emit_convert, emit_select, get_bits_dtype
from stagedflow._compiler.loops.indices import Indices, emit_clamped_index, emit_index_value, get_width
from stagedflow._compiler.loops.ir import BOOL, I32, Index, Operand, Operands, create_constant
from stagedflow._compiler.loops.nests import LoopNest, emit_on_one_thread, emit_parallel_for
from stagedflow._compiler.tensor.fusion import get_element_cost
from stagedflow._compiler.tensor.ir import Op, Shape, Value, find_minor_axis
from stagedflow._compiler.tensor.operations import GATHER_ATTRIBUTES

# A scatter into registers takes a select for each pair of an update and an element.
_MAX_SELECT_COUNT = 256


def _emit_start_indices(emitter: KernelEmitter, starts: Sequence[Value], shape: Shape, slice_shape: Shape) -> Indices:
    axes = zip(starts, shape, slice_shape, strict=True)
    return tuple(emit_clamped_index(emitter.builder, emitter.read_scalar(start), n - m) for start, n, m in axes)


def _emit_dynamic_slice(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    (source, *starts), result = op.operands, op.results[0]
    start = _emit_start_indices(emitter, starts, source.shape, result.shape)
    if isinstance(array := emitter[source], MemRef):
        prefetch_later_slice(emitter, op, array, start)
    return [create_slice(emitter, result, array, start)]


def _emit_indices_equal(builder: IRBuilder, indices: Indices, constants: Shape) -> Operand:
    are_equal = create_constant(1, BOOL)
    for index, constant in zip(indices, constants, strict=True):
        is_equal = emit_arithmetic(builder, "EQ", emit_index_value(builder, index), constant)
        are_equal = emit_arithmetic(builder, "and", are_equal, is_equal)
    return are_equal


def _emit_dynamic_update_slice(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    (source, update, *starts), builder = op.operands, emitter.builder
    if update.shape == source.shape or not update.size:
        return [emitter[update if update.size else source]]
    start = _emit_start_indices(emitter, starts, source.shape, update.shape)
    is_varying = emitter[source].is_varying or emitter[update].is_varying or get_width(*start) > 1

    def emit_element(indices: Shape) -> Operand:
        element = emitter[source].read(builder, indices)
        for offsets in iterate_indices(update.shape):
            candidate = tuple(map(operator.sub, indices, offsets))
            if all(0 <= i <= n - m for i, n, m in zip(candidate, source.shape, update.shape, strict=True)):
                is_updated = _emit_indices_equal(builder, start, candidate)
                element = emit_select(builder, is_updated, emitter[update].read(builder, offsets), element)
        return element

    if emitter.fits_in_registers(source.shape, is_varying):
        return [RegisterArray.tabulate(source, emit_element)]
    destination = emitter.get_writable_buffer(op, source, op.results[0], is_varying)
    emitter.emit_copy(destination.get_subview(start, update.shape), emitter[update], emitter.lanes.mask)
    return [destination.create_next_version()]


def _emit_is_in_range(builder: IRBuilder, unsigned: Operand, maximum: int) -> Operand:
    return emit_arithmetic(builder, "LE", unsigned, maximum)


@dataclasses.dataclass(frozen=True)
class _DimensionNumbers:
    """Those of a gather or a scatter: the index in the operand of each element of the windows."""

    operand_rank: int
    window_axes: Shape
    collapsed_axes: Shape
    operand_batch_axes: Shape
    indices_batch_axes: Shape
    indexed_axes: Shape
    index_vector_axis: int
    is_scatter: bool

    @classmethod
    def from_op(cls, op: Op) -> _DimensionNumbers:
        names = GATHER_ATTRIBUTES.values() if op.name == "gather" else GATHER_ATTRIBUTES.keys()
        window, collapsed, operand_batch, indices_batch, indexed, vector = (op.attributes.get(n, ()) for n in names)
        return cls(
            len(op.operands[0].shape),
            window,
            collapsed,
            operand_batch,
            indices_batch,
            indexed,
            sum(vector),
            op.name == "scatter",
        )

    @property
    def window_to_operand_axes(self) -> dict[int, int]:
        axes = [i for i in range(self.operand_rank) if i not in (*self.collapsed_axes, *self.operand_batch_axes)]
        return dict(zip(self.window_axes, axes, strict=True))

    def emit_operand_indices(
        self, builder: IRBuilder, starts: Array, indices: Indices, max_starts: Shape
    ) -> tuple[Indices, Operand]:
        """Return the indices with each start clamped to `max_starts`, and whether a scatter's starts were in range."""
        batch = [index for axis, index in enumerate(indices) if axis not in self.window_axes]
        result: list[Index] = [0] * self.operand_rank
        is_in_range, vector_axis = create_constant(1, BOOL), self.index_vector_axis
        for i, axis in enumerate(self.indexed_axes):
            component = (i,) if vector_axis < len(starts.shape) else ()
            start = starts.read(builder, (*batch[:vector_axis], *component, *batch[vector_axis:]))
            start = emit_convert(builder, start, I32) if start.dtype.itemsize < 4 else start
            # As an unsigned number, a negative start is too large. A scatter drops it, so any valid index will do.
            unsigned = emit_convert(builder, start, get_bits_dtype(start.dtype))
            result[axis] = emit_clamped_index(builder, unsigned if self.is_scatter else start, max_starts[axis])
            if self.is_scatter:
                is_in_range = emit_arithmetic(
                    builder, "and", is_in_range, _emit_is_in_range(builder, unsigned, max_starts[axis])
                )
        for axis, indices_axis in zip(self.operand_batch_axes, self.indices_batch_axes, strict=True):
            result[axis] = batch[indices_axis - (indices_axis > vector_axis)]
        for window_axis, axis in self.window_to_operand_axes.items():
            result[axis] = result[axis] + indices[window_axis]
        return tuple(result), is_in_range


def _emit_gather(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    numbers, result, slice_sizes = _DimensionNumbers.from_op(op), op.results[0], op.attributes["slice_sizes"]
    source, starts = (emitter[value] for value in op.operands)
    max_starts = tuple(map(operator.sub, source.shape, slice_sizes))
    if result.size and not all(slice_sizes):
        raise UnsupportedError("it gathers slices of no elements")
    is_varying = source.is_varying or starts.is_varying
    if not emitter.fits_in_registers(result.shape, is_varying):
        source, starts = emitter.make_indexable(source), emitter.make_indexable(starts)

    def emit_element(indices: Indices) -> Operand:
        return source.read(
            emitter.builder, numbers.emit_operand_indices(emitter.builder, starts, indices, max_starts)[0]
        )

    contiguous = {i for i, axis in numbers.window_to_operand_axes.items() if axis not in source.reads.strided_axes}
    buffers, strided_axes = (
        source.reads.buffers | starts.reads.buffers,
        frozenset(range(len(result.shape))) - contiguous,
    )
    cost = get_element_cost(op) + source.reads.cost + starts.reads.cost
    reads = ReadPattern(buffers, buffers, strided_axes, len(result.shape) <= 1, cost)
    return [LazyArray.create(result, is_varying, reads, emit_element)]


def _emit_scatter(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    """The updates are applied in order. A window that is not wholly in bounds is dropped."""
    if len(op.results) > 1:
        raise UnsupportedError("it scatters several arrays at once")
    numbers, builder, (source, starts_value, updates_value) = (
        _DimensionNumbers.from_op(op),
        emitter.builder,
        op.operands,
    )
    if not (source.size and updates_value.size):
        return [emitter[source]]
    window_sizes = {axis: updates_value.shape[i] for i, axis in numbers.window_to_operand_axes.items()}
    max_starts = tuple(extent - window_sizes.get(axis, 1) for axis, extent in enumerate(source.shape))
    is_varying = any(emitter[value].is_varying for value in op.inputs)
    combine = lambda old, update: emitter.emit_scalar_block(op.blocks[0], [old, update])[0]

    if emitter.fits_in_registers(source.shape, is_varying) and source.size * updates_value.size <= _MAX_SELECT_COUNT:
        elements = dict(zip(iterate_indices(source.shape), emitter[source].read_all(builder), strict=True))
        for indices in iterate_indices(updates_value.shape):
            target, is_in_range = numbers.emit_operand_indices(builder, emitter[starts_value], indices, max_starts)
            for candidate, old in elements.items():
                is_hit = emit_arithmetic(builder, "and", is_in_range, _emit_indices_equal(builder, target, candidate))
                if is_hit.constant != 0:
                    combined = combine(old, emitter[updates_value].read(builder, indices))
                    elements[candidate] = emit_select(builder, is_hit, combined, old)
        return [RegisterArray.create(source, list(elements.values()))]

    destination = emitter.get_writable_buffer(op, source, op.results[0], is_varying)
    starts, updates = emitter.make_indexable(emitter[starts_value]), emitter.make_indexable(emitter[updates_value])
    is_overwrite = op.blocks[0].results == op.blocks[0].args[1:]

    def emit_update(indices: Indices) -> None:
        target, is_applied = numbers.emit_operand_indices(builder, starts, indices, max_starts)
        if is_varying and emitter.lanes.mask is not None:
            is_applied = emit_arithmetic(builder, "and", is_applied, emitter.lanes.mask)
        if is_applied.width == 1:  # a branch keeps more cache misses in flight than a select would

            def store_update() -> Operands:
                update = updates.read(builder, indices)
                update = update if is_overwrite else combine(destination.reload(builder, target), update)
                destination.write(builder, target, update)
                return []

            builder.emit_if(is_applied, store_update, [])
            return
        old = destination.reload(builder, target)
        combined = combine(old, updates.read(builder, indices))
        destination.write(builder, target, emit_select(builder, is_applied, combined, old))

    # The elements of one window are distinct, so threads or SIMD lanes may update them together.
    window_shape = tuple(n if axis in numbers.window_axes else 1 for axis, n in enumerate(updates.shape))
    if builder.thread_count > 1 and math.prod(window_shape) == 1:
        emit_on_one_thread(builder, lambda: LoopNest(updates.shape).emit_for_each(builder, emit_update))
    elif builder.thread_count > 1:

        def emit_window(origin: Indices) -> None:
            emit_shifted = lambda offsets: emit_update(tuple(map(operator.add, origin, offsets)))
            emit_parallel_for(builder, LoopNest(window_shape), emit_shifted)

        LoopNest(tuple(map(operator.floordiv, updates.shape, window_shape))).emit_for_each(builder, emit_window)
    else:
        minor_axis = find_minor_axis(updates.shape)
        vector_axis = minor_axis if not is_varying and minor_axis in numbers.window_axes else None
        LoopNest(updates.shape, vector_axis, emitter.get_vector_width(source.dtype)).emit_for_each(builder, emit_update)
    return [destination.create_next_version()]


RULES: dict[str, Rule] = {
    "dynamic_slice": _emit_dynamic_slice,
    "dynamic_update_slice": _emit_dynamic_update_slice,
    "gather": _emit_gather,
    "scatter": _emit_scatter,
}
