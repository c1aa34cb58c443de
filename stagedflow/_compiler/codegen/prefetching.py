"""Prefetches the slices that later steps read, where the hardware prefetcher cannot follow them.

A tile of a time-major array has a short run of elements in each step, and consecutive runs are often pages apart.
"""

import dataclasses

from stagedflow._compiler.codegen.arrays import MemRef
from stagedflow._compiler.codegen.emitter import KernelEmitter
from stagedflow._compiler.loops.indices import Indices, get_width
from stagedflow._compiler.loops.ir import AffineIndex
from stagedflow._compiler.loops.locality import CACHE_LINE_BYTES
from stagedflow._compiler.loops.memory import emit_prefetch
from stagedflow._compiler.loops.nests import LoopNest
from stagedflow._compiler.tensor.ir import Op, find_minor_axis

_DISTANCE_STEPS = 4
# More prefetches in a step would wait for each other.
_MAX_SLICE_BYTES = 1024


def _find_direction(emitter: KernelEmitter, dynamic_slice: Op) -> int:
    """Return -1 if the first index is a counter subtracted from a constant, as in a reversed scan, and otherwise 1."""
    defining_op = emitter.block.defining_ops.get(dynamic_slice.operands[1])
    return -1 if defining_op is not None and defining_op.name == "subtract" else 1


def prefetch_later_slice(emitter: KernelEmitter, dynamic_slice: Op, source: MemRef, start: Indices) -> None:
    shape, itemsize, cache_bytes = dynamic_slice.results[0].shape, source.dtype.itemsize, emitter.target.cache_bytes
    origin = AffineIndex() + source.origin
    if not (cache_bytes and start and isinstance(start[0], AffineIndex) and get_width(*start) == 1):
        return
    slice_bytes = dynamic_slice.results[0].nbytes * origin.width
    is_large_operand = not source.buffer.is_writable and source.buffer.size * itemsize > cache_bytes[1]
    has_gaps = source.strides[0] * itemsize > max(2 * slice_bytes, CACHE_LINE_BYTES) and origin.lane_stride <= 1
    if not (is_large_operand and has_gaps and slice_bytes <= _MAX_SLICE_BYTES):
        return
    later_start = (start[0] + _find_direction(emitter, dynamic_slice) * _DISTANCE_STEPS, *start[1:])
    later = source.get_subview(later_start, shape)
    axis = find_minor_axis(shape) if source.strides[-1] == 1 else None

    def prefetch_line(indices: Indices) -> None:
        index = AffineIndex() + later.get_offset(indices)
        emit_prefetch(emitter.builder, source.buffer, dataclasses.replace(index, lane_stride=0, width=1))

    LoopNest(shape, axis, CACHE_LINE_BYTES // itemsize).emit_for_each(emitter.builder, prefetch_line)
