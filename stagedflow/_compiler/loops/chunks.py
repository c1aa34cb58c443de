"""Divides the elements of a shape among a thread group: a contiguous chunk for each block, and strides within it.

Arrays with the same leading axis have the same rows in each block, and arrays of one shape have the same elements in
each thread. An access records that, so that `placement.py` and `barriers.py` can keep such data on chip.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from stagedflow._compiler.loops.arithmetic import emit_arithmetic
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.conversions import emit_convert
from stagedflow._compiler.loops.indices import Indices, as_index, emit_index_value, linearize_indices
from stagedflow._compiler.loops.ir import (
    BLOCK_INDEX,
    BOOL,
    THREAD_INDEX,
    U32,
    Access,
    AffineIndex,
    Buffer,
    Index,
    Operand,
    Operands,
    Owner,
    create_constant,
)
from stagedflow._compiler.tensor.ir import Shape, get_row_major_strides

# A later axis is divided too if a smaller fraction of the blocks would have work.
_MIN_UTILIZATION = 0.75
# Each unrolled iteration that divides its index keeps an address of its own in a register.
_MAX_IRREGULAR_UNROLL = 8


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Each of `block_count` blocks has `length` indices along the axes up to `axis`, flattened, and all of the rest."""

    shape: Shape
    axis: int
    length: int
    block_count: int

    @classmethod
    def create(cls, shape: Shape, block_count: int = 1) -> Chunk:
        """With a `block_count` of 1, every block has the whole of `shape`."""
        for axis in range(len(shape)):
            count = math.prod(shape[: axis + 1])
            length = math.ceil(count / block_count)
            if count > 1 and count >= _MIN_UTILIZATION * length * block_count:
                return cls(shape, axis, length, block_count)
        return cls(shape, len(shape) - 1, math.ceil(math.prod(shape) / block_count), block_count)

    @property
    def local_shape(self) -> Shape:
        return (self.length, *self.shape[self.axis + 1 :])

    @property
    def size(self) -> int:
        return math.prod(self.local_shape)

    @property
    def is_divided_by_rows(self) -> bool:
        return self.block_count > 1 and math.prod(self.shape[: self.axis]) == 1


class Element(NamedTuple):
    indices: Indices
    # The row-major index within the block's chunk.
    local_index: Index


def emit_quotient(builder: IRBuilder, index: Index, divisor: int, modulus: int | None = None) -> Index:
    """Return `index // divisor % modulus`, for an index that is not negative."""
    if isinstance(index, int):
        return index // divisor % (modulus or index + 1)
    if modulus == 1:
        return 0
    if divisor == 1 and modulus is None:
        return index
    quotient = emit_index_value(builder, index, U32)
    quotient = builder.emit_elementwise("integer_divide", quotient, divisor) if divisor > 1 else quotient
    return as_index(builder.emit_elementwise("integer_remainder", quotient, modulus) if modulus else quotient)


def _delinearize(builder: IRBuilder, index: Index, shape: Shape) -> Indices:
    axes = enumerate(zip(get_row_major_strides(shape), shape, strict=True))
    return tuple(emit_quotient(builder, index, stride, n if axis or n == 1 else None) for axis, (stride, n) in axes)


def _emit_local_indices(builder: IRBuilder, shape: Shape, start: Index, stride: int, step: Index) -> Indices:
    """Delinearize `start + step * stride`. Where it can, `step` only adds a constant, which is free in an address."""

    def emit_index(axis: int, axis_stride: int) -> Index:
        extent, span = shape[axis], shape[axis] * axis_stride
        if extent == 1:
            return 0
        if axis and stride % span == 0:
            return emit_quotient(builder, start, axis_stride, extent)
        if stride % axis_stride == 0 and (not axis or (span % stride == 0 and isinstance(step, int))):
            offset = step * (stride // axis_stride)
            quotient = emit_quotient(builder, start, axis_stride) if stride > axis_stride else 0
            return quotient + (emit_quotient(builder, offset, 1, extent) if axis else offset)
        flat_index = step * stride + (start if axis_stride % stride else 0)
        return emit_quotient(builder, flat_index, axis_stride, extent if axis else None)

    return tuple(map(emit_index, range(len(shape)), get_row_major_strides(shape)))


def _is_regular(shape: Shape, stride: int) -> bool:
    return all(stride % n == 0 or n % stride == 0 for n in get_row_major_strides(shape))


def _emit_element(builder: IRBuilder, chunk: Chunk, start: Index, stride: int, step: Index) -> Element:
    first, *others = _emit_local_indices(builder, chunk.local_shape, start, stride, step)
    leading, block = chunk.shape[: chunk.axis + 1], as_index(BLOCK_INDEX) if chunk.block_count > 1 else 0
    if math.prod(leading[:-1]) == 1:
        outer = (*[0] * chunk.axis, block * chunk.length + first)[: len(leading)]
    elif leading[-1] % chunk.length == 0:
        *rows, column = _delinearize(builder, block, (*leading[:-1], leading[-1] // chunk.length))
        outer = (*rows, column * chunk.length + first)
    else:
        outer = _delinearize(builder, block * chunk.length + first, leading)
    return Element((*outer, *others), start + step * stride)


def _squeeze_indices(shape: Shape, indices: Indices) -> tuple[tuple[int, Index], ...]:
    return tuple((extent, i) for extent, i in zip(shape, indices, strict=False) if extent != 1 or i != 0)


# It takes some elements, the condition under which all of them exist, the fraction of threads for which that holds,
# and a state. It returns the next state.
EmitElements = Callable[[list[Element], Operand, float, Operands], Operands]


def emit_chunk_loop(
    builder: IRBuilder,
    chunk: Chunk,
    start: Index,
    stride: int,
    state: Operands,
    emit_elements: EmitElements,
    batch_length: int = 1,
    max_unroll: int = 1,
) -> Operands:
    """Visit every `stride`-th element of a block's chunk from `start`, which is less than `stride`.

    `emit_elements` gets up to `batch_length` elements at a time. At most `max_unroll` of them are emitted with no loop.
    """
    emit, block = partial(emit_arithmetic, builder), emit_convert(builder, BLOCK_INDEX, U32)
    whole_count, remainder = divmod(math.prod(chunk.shape), chunk.size)
    has_chunk, size = create_constant(1, BOOL), create_constant(chunk.size, U32)
    if whole_count + bool(remainder) < chunk.block_count:
        has_chunk = emit("LT", block, whole_count + bool(remainder))
    if remainder:
        size = emit("select", emit("LT", block, whole_count), size, create_constant(remainder, U32))
    step_count, complete_count = math.ceil(chunk.size / stride), (remainder or chunk.size) // stride
    max_unroll = max_unroll if _is_regular(chunk.local_shape, stride) else min(max_unroll, _MAX_IRREGULAR_UNROLL)

    def emit_batch(first_step: Index, length: int, is_complete: bool, state: Operands) -> Operands:
        elements = [_emit_element(builder, chunk, start, stride, first_step + i) for i in range(length)]
        exists, fraction = has_chunk, 1.0
        if not is_complete:
            exists = emit("and", exists, emit("LT", emit_index_value(builder, elements[0].local_index, U32), size))
            fraction = min(1, chunk.size / stride - first_step) if isinstance(first_step, int) else 1
        outer, block_stride = builder.chunk_indices, chunk.size * (chunk.block_count > 1)
        builder.chunk_indices = outer | {
            _squeeze_indices(chunk.shape, indices): (block_stride, local_index) for indices, local_index in elements
        }
        if chunk.is_divided_by_rows:
            builder.chunk_indices |= {element.indices[chunk.axis]: (chunk.length, 0) for element in elements}
        state = emit_elements(elements, exists, fraction, state)
        builder.chunk_indices = outer
        return state

    def emit_steps(first: int, stop: int, length: int, is_complete: bool, state: Operands) -> Operands:
        if step_count > max_unroll and (trip_count := (stop - first) // length) > 1:
            emit_body = lambda i, carry: emit_batch(as_index(i) * length + first, length, is_complete, carry)
            state, first = builder.emit_for(trip_count, state, emit_body), first + trip_count * length
        for step in range(first, stop, length):
            state = emit_batch(step, min(length, stop - step), is_complete, state)
        return state

    return emit_steps(complete_count, step_count, 1, False, emit_steps(0, complete_count, batch_length, True, state))


def locate_element(
    builder: IRBuilder, buffer: Buffer, origin: Index, shape: Shape, strides: Shape, indices: Indices
) -> Access:
    """Return the access to one element of a strided view, with what is known of the block and thread that make it."""
    index = AffineIndex() + origin + linearize_indices(indices, strides)
    if builder.module.block_size == 1:
        return Access(buffer, index)
    block_stride, owner = dict((AffineIndex() + origin).terms).get(BLOCK_INDEX, 0), Owner.ANY
    is_dense = all(a == b or n == 1 for a, b, n in zip(strides, get_row_major_strides(shape), shape, strict=True))
    if is_dense and (found := builder.chunk_indices.get(_squeeze_indices(shape, indices))) and not block_stride:
        chunk_size, local_index = found
        index = AffineIndex() + origin + as_index(BLOCK_INDEX) * chunk_size + local_index
        if origin == 0 and (chunk_size or builder.module.block_count == 1):
            # Only a loop whose stride is the block size starts at the thread's own index.
            is_own = dict((AffineIndex() + local_index).terms).get(THREAD_INDEX) == 1
            block_stride, owner = chunk_size, Owner.THREAD if is_own else Owner.ANY
    elif isinstance(origin, int):
        highest = [i if isinstance(i, int) else n - 1 for i, n in zip(indices, shape, strict=False)]
        for axis, i in enumerate(indices[: len(shape)]):
            others = linearize_indices((*highest[:axis], 0, *highest[axis + 1 :]), strides)
            if (row := builder.chunk_indices.get(i)) and isinstance(others, int) and origin + others < strides[axis]:
                block_stride = row[0] * strides[axis]
    if not (block_stride and buffer.is_writable):
        return Access(buffer, index, owner=owner)
    terms = list(index.terms)
    terms.remove((BLOCK_INDEX, block_stride))
    return Access(buffer, dataclasses.replace(index, terms=tuple(terms)), block_stride, owner)
