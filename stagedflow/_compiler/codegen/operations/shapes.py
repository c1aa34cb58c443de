"""Operations that create arrays, or that move elements to indices which are known at compile time."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence

from stagedflow._compiler.codegen.arrays import Array, LazyArray, MemRef, ReadPattern, RegisterArray, SplatArray
from stagedflow._compiler.codegen.emitter import KernelEmitter, Rule
from stagedflow._compiler.loops.arithmetic import emit_arithmetic
from stagedflow._compiler.loops.conversions import emit_convert, emit_select
from stagedflow._compiler.loops.indices import Indices, as_index, emit_index_value, get_width, linearize_indices
from stagedflow._compiler.loops.ir import BOOL, U32, Buffer, Index, Operand, create_constant
from stagedflow._compiler.tensor.ir import Op, Shape, Value, get_row_major_strides, is_float

# In instructions for each element.
_COST_PER_PART, _MAX_SELECTION_COST = 3, 16
# Around a smaller array, one loop that fills the whole result is shorter than one for each border.
_MIN_BORDERED_ELEMENTS = 1024


def _create_view(
    emitter: KernelEmitter,
    result: Value,
    source: Array,
    map_indices: Callable[[Indices], Indices],
    source_axes: Iterable[int | None],
    has_varying_indices: bool = False,
) -> Array:
    """Return the elements of `source` at `map_indices(indices)`. Each result axis follows one of `source_axes`."""
    is_varying = has_varying_indices or source.is_varying
    if not emitter.fits_in_registers(result.shape, is_varying):
        source = emitter.make_indexable(source)
    if isinstance(source, SplatArray):
        return SplatArray.create(result.shape, source.element, source.is_initialized)
    strided_axes = frozenset(i for i, axis in enumerate(source_axes) if axis in source.reads.strided_axes)
    buffers = source.reads.buffers
    reads = ReadPattern(buffers, buffers, strided_axes, len(result.shape) <= 1, source.reads.cost)
    return LazyArray.create(
        result, is_varying, reads, lambda indices: source.read(emitter.builder, map_indices(indices))
    )


def create_slice(
    emitter: KernelEmitter, result: Value, source: Array, start: Indices, steps: Shape | None = None
) -> Array:
    if isinstance(source, MemRef):
        return source.get_subview(start, result.shape, steps)
    strides = steps or (1,) * len(start)
    map_indices = lambda indices: tuple(first + i * n for first, i, n in zip(start, indices, strides, strict=True))
    return _create_view(emitter, result, source, map_indices, range(len(start)), get_width(*start) > 1)


def _emit_constant(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    data, result = op.constant, op.results[0]
    assert data is not None
    to_operand = lambda x: create_constant(float(x) if is_float(data.dtype) else int(x), data.dtype)
    if data.size == 1:
        return [SplatArray.create(result.shape, to_operand(data.reshape(())))]
    if emitter.fits_in_registers(result.shape, False):
        return [RegisterArray.tabulate(result, lambda indices: to_operand(data[indices]))]
    name = f"@table.{hashlib.sha1(data.tobytes()).hexdigest()}"
    emitter.builder.module.tables[name] = data.tobytes()
    return [MemRef.create(result.shape, False, Buffer(name, data.dtype, data.size, is_writable=False), 0)]


def _emit_undefined(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    return [SplatArray.create(op.results[0].shape, create_constant(0, op.results[0].dtype), is_initialized=False)]


def _emit_materialize(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    array = emitter[op.operands[0]]
    if not isinstance(array, LazyArray):
        return [array]
    return [emitter.try_compute_in_place(op, op.operands[0], array.is_varying) or emitter.copy_to_scratch(array)]


def _emit_iota(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    (axis,), result, builder = op.attributes["iota_dimension"], op.results[0], emitter.builder
    emit_element = lambda indices: emit_convert(builder, emit_index_value(builder, indices[axis]), result.dtype)
    return [LazyArray.create(result, False, ReadPattern(is_flattenable=len(result.shape) == 1), emit_element)]


def _emit_broadcast(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    source, result, dimensions = emitter[op.operands[0]], op.results[0], op.attributes["broadcast_dimensions"]
    if source.size == 1:
        return [SplatArray.create(result.shape, source.read(emitter.builder, (0,) * len(dimensions)))]
    if source.size == result.size and list(dimensions) == sorted(dimensions):
        return _emit_reshape(emitter, op)
    source_axes = {dimension: axis for axis, dimension in enumerate(dimensions) if source.shape[axis] > 1}
    map_indices = lambda indices: tuple(indices[axis] if axis in source_axes else 0 for axis in dimensions)
    return [_create_view(emitter, result, source, map_indices, map(source_axes.get, range(len(result.shape))))]


def _emit_reshape(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    source, result = emitter[op.operands[0]], op.results[0]
    if isinstance(source, SplatArray):
        return [SplatArray.create(result.shape, source.element, source.is_initialized)]
    if isinstance(source, RegisterArray) or emitter.fits_in_registers(result.shape, source.is_varying):
        return [RegisterArray.create(result, source.read_all(emitter.builder))]
    rank, find_non_unit_axes = len(source.shape), lambda shape: [axis for axis, n in enumerate(shape) if n != 1]
    result_axes, source_axes = find_non_unit_axes(result.shape), find_non_unit_axes(source.shape)
    # A flat index would hide from a thread group which block and thread have an element.
    keeps_axes = not source.reads.is_flattenable or (emitter.builder.thread_count > 1 and isinstance(source, LazyArray))
    if keeps_axes and [result.shape[axis] for axis in result_axes] == [source.shape[axis] for axis in source_axes]:
        to_result = dict(zip(source_axes, result_axes, strict=True))
        to_source = dict(zip(result_axes, source_axes, strict=True))
        map_indices = lambda indices: tuple(indices[to_result[i]] if i in to_result else 0 for i in range(rank))
        return [_create_view(emitter, result, source, map_indices, map(to_source.get, range(len(result.shape))))]
    if not source.reads.is_flattenable:
        source = emitter.copy_to_scratch(source)
    if isinstance(source, MemRef):
        return [source.reshape(result.shape)]

    def emit_element(indices: Indices) -> Operand:
        flat_index = linearize_indices(indices, get_row_major_strides(result.shape))
        return source.read(emitter.builder, (*[0] * (rank - 1), flat_index) if rank else ())

    buffers, reindexed_buffers = source.reads.buffers, source.reads.reindexed_buffers
    reads = ReadPattern(buffers, reindexed_buffers, frozenset(result_axes[:-1]), True, source.reads.cost)
    return [LazyArray.create(result, source.is_varying, reads, emit_element)]


def _emit_transpose(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    permutation = op.attributes["permutation"]
    map_indices = lambda indices: tuple(indices[permutation.index(axis)] for axis in range(len(permutation)))
    return [_create_view(emitter, op.results[0], emitter[op.operands[0]], map_indices, permutation)]


def _emit_slice(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    start, steps = op.attributes["start_indices"], op.attributes["strides"]
    return [create_slice(emitter, op.results[0], emitter[op.operands[0]], start, steps)]


def _emit_reverse(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    axes, shape = op.attributes["dimensions"], op.results[0].shape
    map_indices = lambda indices: tuple(i * -1 + (shape[a] - 1) if a in axes else i for a, i in enumerate(indices))
    return [_create_view(emitter, op.results[0], emitter[op.operands[0]], map_indices, range(len(shape)))]


def _emit_windows(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    """Not in StableHLO: each result axis advances along one of `source_axes` by one of `steps`."""
    source, axes, steps = emitter[op.operands[0]], op.attributes["source_axes"], op.attributes["steps"]
    pairs = list(zip(axes, steps, strict=True))
    coefficients = [tuple(step * (axis == i) for axis, step in pairs) for i in range(len(source.shape))]
    map_indices = lambda indices: tuple(linearize_indices(indices, row) for row in coefficients)
    return [_create_view(emitter, op.results[0], source, map_indices, axes)]


def _copy_to_origins(
    emitter: KernelEmitter, result: Value, parts: Sequence[Array], origins: Iterable[Indices]
) -> MemRef:
    destination = emitter.allocate(result.shape, result.dtype, any(part.is_varying for part in parts))
    pairs = zip(parts, origins, strict=True)
    emitter.emit_copies([(destination.get_subview(origin, part.shape), part) for part, origin in pairs])
    return destination


def _get_selection_cost(parts: Sequence[Array]) -> int:
    return sum(part.reads.cost + _COST_PER_PART for part in parts)


def _should_select_parts(emitter: KernelEmitter, parts: Sequence[Array]) -> bool:
    """A thread group would need a barrier after it has copied the parts."""
    return emitter.builder.thread_count > 1 and _get_selection_cost(parts) <= _MAX_SELECTION_COST


def _select_parts(emitter: KernelEmitter, result: Value, parts: Sequence[Array], origins: Sequence[Indices]) -> Array:
    """Return a lazy array that reads every part at clamped indices, and selects the last that covers its index."""
    builder, parts = emitter.builder, list(map(emitter.make_indexable, parts))

    def read_part(part: Array, origin: Indices, indices: Indices) -> tuple[Operand, Operand]:
        is_covered, clamped = create_constant(1, BOOL), list(indices)
        for axis, (extent, first) in enumerate(zip(part.shape, origin, strict=True)):
            if (first, extent) != (0, result.shape[axis]):
                offset = emit_index_value(builder, indices[axis] + first * -1, U32)
                is_covered = emit_arithmetic(builder, "and", is_covered, emit_arithmetic(builder, "LT", offset, extent))
                clamped[axis] = as_index(emit_arithmetic(builder, "minimum", offset, extent - 1)) if extent > 1 else 0
        return is_covered, part.read(builder, tuple(clamped))

    def emit_element(indices: Indices) -> Operand:
        (_, element), *others = (read_part(*pair, indices) for pair in zip(parts, origins, strict=True))
        for is_covered, other in others:
            element = emit_select(builder, is_covered, other, element)
        return element

    buffers, strided_axes = (reads := ReadPattern.combine([x.reads for x in parts], 0)).buffers, reads.strided_axes
    reads = ReadPattern(buffers, buffers, strided_axes, len(result.shape) <= 1, _get_selection_cost(parts))
    return LazyArray.create(result, False, reads, emit_element)


def _emit_concatenate(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    (axis,), result = op.attributes["dimension"], op.results[0]
    parts = [emitter[value] for value in op.operands if value.size]
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))

    def replace_index(indices: Indices, index: Index) -> Indices:
        return (*indices[:axis], index, *indices[axis + 1 :])

    def emit_element(indices: Shape) -> Operand:
        i = bisect.bisect_right(starts, indices[axis]) - 1
        return parts[i].read(emitter.builder, replace_index(indices, indices[axis] - starts[i]))

    if emitter.fits_in_registers(result.shape, any(part.is_varying for part in parts)):
        return [RegisterArray.tabulate(result, emit_element)]
    origins = [replace_index((0,) * len(result.shape), start) for start in starts[:-1]]
    if _should_select_parts(emitter, parts):
        return [_select_parts(emitter, result, parts, origins)]
    return [_copy_to_origins(emitter, result, parts, origins)]


def _emit_assemble(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    """Not in StableHLO: the operands cover the result, each from its own origin."""
    coordinates, rank = op.attributes["origins"], len(op.results[0].shape)
    origins = (coordinates[i : i + rank] for i in range(0, len(coordinates), rank))
    return [_copy_to_origins(emitter, op.results[0], [emitter[value] for value in op.operands], origins)]


def _list_borders(shape: Shape, lows: Shape, interior_shape: Shape) -> list[tuple[Shape, Shape]]:
    """Return the origin and the shape of each of the boxes that surround an interior, which begins at `lows`."""
    return [
        (
            (*lows[:axis], start, *[0] * len(shape[axis + 1 :])),
            (*interior_shape[:axis], stop - start, *shape[axis + 1 :]),
        )
        for axis, low in enumerate(lows)
        for start, stop in ((0, low), (low + interior_shape[axis], shape[axis]))
        if stop > start
    ]


def _emit_pad(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    source, padding, result = emitter[op.operands[0]], emitter.read_scalar(op.operands[1]), op.results[0]
    lows, steps = op.attributes["edge_padding_low"], tuple(gap + 1 for gap in op.attributes["interior_padding"])
    # Negative padding drops elements, so only these indices of the source remain.
    ranges = [
        range(max(0, -(low // step)), min(source_extent, -((low - result_extent) // step)))
        for low, step, source_extent, result_extent in zip(lows, steps, source.shape, result.shape, strict=True)
    ]

    def emit_element(indices: Shape) -> Operand:
        divisions = [divmod(i - low, step) for i, low, step in zip(indices, lows, steps, strict=True)]
        is_source = all(not remainder and i in kept for (i, remainder), kept in zip(divisions, ranges, strict=True))
        return source.read(emitter.builder, tuple(i for i, _ in divisions)) if is_source else padding

    is_varying = source.is_varying or padding.width > 1
    if emitter.fits_in_registers(result.shape, is_varying):
        return [RegisterArray.tabulate(result, emit_element)]
    if source.size and set(steps) == {1} and _should_select_parts(emitter, [source]):
        parts = [SplatArray.create(result.shape, padding), source]
        return [_select_parts(emitter, result, parts, [(0,) * len(lows), lows])]
    destination = emitter.allocate(result.shape, result.dtype, is_varying)
    is_bordered = set(steps) == {1} and tuple(map(len, ranges)) == source.shape
    is_bordered &= source.size >= _MIN_BORDERED_ELEMENTS and 2 * source.size > result.size and result.shape[-1] > 8
    for origin, shape in _list_borders(result.shape, lows, source.shape) if is_bordered else []:
        emitter.emit_copy(destination.get_subview(origin, shape), SplatArray.create(shape, padding))
    if not is_bordered:
        emitter.emit_copy(destination, SplatArray.create(result.shape, padding))
    if (interior := Value(tuple(map(len, ranges)), result.dtype)).size:
        if interior.shape != source.shape:
            source = create_slice(emitter, interior, source, tuple(kept.start for kept in ranges))
        start = tuple(low + kept.start * step for low, kept, step in zip(lows, ranges, steps, strict=True))
        emitter.emit_copy(destination.get_subview(start, interior.shape, steps), source)
    return [destination]


RULES: dict[str, Rule] = {
    "constant": _emit_constant,
    "undefined": _emit_undefined,
    "materialize": _emit_materialize,
    "iota": _emit_iota,
    "broadcast_in_dim": _emit_broadcast,
    "reshape": _emit_reshape,
    "transpose": _emit_transpose,
    "slice": _emit_slice,
    "reverse": _emit_reverse,
    "windows": _emit_windows,
    "concatenate": _emit_concatenate,
    "assemble": _emit_assemble,
    "pad": _emit_pad,
}
