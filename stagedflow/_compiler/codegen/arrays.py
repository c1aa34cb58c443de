"""The representations of an array during code generation: in registers, in memory, lazy, or a splat."""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stagedflow._compiler.loops.arithmetic import emit_arithmetic
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.chunks import locate_element
from stagedflow._compiler.loops.conversions import emit_select
from stagedflow._compiler.loops.indices import Indices, emit_index_value, get_width, linearize_indices
from stagedflow._compiler.loops.ir import Access, Buffer, Index, Operand, Operands
from stagedflow._compiler.loops.memory import emit_load, emit_store
from stagedflow._compiler.loops.nests import LoopNest
from stagedflow._compiler.tensor.ir import Shape, Value, get_row_major_strides


@dataclasses.dataclass(frozen=True, slots=True)
class ReadPattern:
    """What the read of one element of an array involves."""

    buffers: frozenset[Buffer] = frozenset()
    # The buffers that are read at indices other than the element's own.
    reindexed_buffers: frozenset[Buffer] = frozenset()
    # The axes along which a vector would have to be gathered.
    strided_axes: frozenset[int] = frozenset()
    # Whether the last index may run past the end of its row, through all elements in row-major order.
    is_flattenable: bool = True
    # The number of instructions, besides the loads.
    cost: int = 0
    # An array that is read at the element's own indices, and is far faster to compute a tile at a time.
    tiled_source: TiledArray | None = None

    @classmethod
    def combine(cls, patterns: Sequence[ReadPattern], cost: int) -> ReadPattern:
        """Return the pattern of an elementwise operation that has `cost` and reads `patterns`."""
        return cls(
            frozenset().union(*(pattern.buffers for pattern in patterns)),
            frozenset().union(*(pattern.reindexed_buffers for pattern in patterns)),
            frozenset().union(*(pattern.strided_axes for pattern in patterns)),
            all(pattern.is_flattenable for pattern in patterns),
            cost + sum(pattern.cost for pattern in patterns),
            next((pattern.tiled_source for pattern in patterns if pattern.tiled_source), None),
        )


_NO_READS = ReadPattern()


def iterate_indices(shape: Shape) -> Iterator[Shape]:
    return itertools.product(*map(range, shape))


def get_row_major_strided_axes(shape: Shape) -> frozenset[int]:
    strides = get_row_major_strides(shape)
    return frozenset(axis for axis, extent in enumerate(shape) if strides[axis] > 1 and extent > 1)


def _find_element_stride(shape: Shape, strides: Shape) -> int | None:
    """Return the distance between consecutive elements in row-major order, if it is the same for all."""
    axes = zip(shape, strides, get_row_major_strides(shape), strict=True)
    ratios = {stride / dense_stride for extent, stride, dense_stride in axes if extent > 1 and dense_stride}
    return None if len(ratios) > 1 else int(min(ratios, default=strides[-1] if strides else 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Array(abc.ABC):
    """An immutable array of one batch element. It `is_varying` if it may differ between the lanes of a tile."""

    shape: Shape
    dtype: np.dtype
    is_varying: bool
    reads: ReadPattern

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abc.abstractmethod
    def read(self, builder: IRBuilder, indices: Indices) -> Operand: ...

    def read_all(self, builder: IRBuilder) -> Operands:
        return [self.read(builder, indices) for indices in iterate_indices(self.shape)]


@dataclasses.dataclass(frozen=True, eq=False)
class RegisterArray(Array):
    """Any permutation of it is free, but a dynamic index costs a select for each element."""

    elements: Operands

    @classmethod
    def create(cls, prototype: Value | Array, elements: Operands) -> RegisterArray:
        return cls(prototype.shape, prototype.dtype, any(x.width > 1 for x in elements), _NO_READS, elements)

    @classmethod
    def from_scalar(cls, x: Operand) -> RegisterArray:
        return cls((), x.dtype, x.width > 1, _NO_READS, [x])

    @classmethod
    def tabulate(cls, prototype: Value, emit_element: Callable[[Shape], Operand]) -> RegisterArray:
        return cls.create(prototype, list(map(emit_element, iterate_indices(prototype.shape))))

    def read(self, builder: IRBuilder, indices: Indices) -> Operand:
        if len(self.elements) == 1:
            return self.elements[0]
        flat_index = 0
        for axis, (index, extent) in enumerate(zip(indices, self.shape, strict=True)):
            if not isinstance(index, int):
                result, *others = (
                    self.read(builder, (*indices[:axis], i, *indices[axis + 1 :])) for i in range(extent)
                )
                for i, other in enumerate(others, 1):
                    is_selected = emit_arithmetic(builder, "EQ", emit_index_value(builder, index), i)
                    result = emit_select(builder, is_selected, other, result)
                return result
            flat_index = flat_index * extent + index
        return self.elements[flat_index]

    def read_all(self, builder: IRBuilder) -> Operands:
        return self.elements


@dataclasses.dataclass(frozen=True, eq=False)
class MemRef(Array):
    """A strided view of a buffer. The `origin` of a varying array has an offset for each lane."""

    buffer: Buffer
    origin: Index
    strides: Shape

    @classmethod
    def create(cls, shape: Shape, is_varying: bool, buffer: Buffer, origin: Index, element_stride: int = 1) -> MemRef:
        """Return a row-major array whose consecutive elements are `element_stride` apart."""
        reads = ReadPattern(frozenset([buffer]), strided_axes=get_row_major_strided_axes(shape))
        strides = tuple(element_stride * stride for stride in get_row_major_strides(shape))
        return cls(shape, buffer.dtype, is_varying, reads, buffer, origin, strides)

    @classmethod
    def with_strides(cls, shape: Shape, is_varying: bool, buffer: Buffer, origin: Index, strides: Shape) -> MemRef:
        """Return an array whose rows may have gaps between them."""
        if (element_stride := _find_element_stride(shape, strides)) is not None:
            return cls.create(shape, is_varying, buffer, origin, element_stride)
        reads = ReadPattern(frozenset([buffer]), strided_axes=get_row_major_strided_axes(shape), is_flattenable=False)
        return cls(shape, buffer.dtype, is_varying, reads, buffer, origin, strides)

    def reshape(self, shape: Shape) -> MemRef:
        assert self.reads.is_flattenable
        reshaped = MemRef.create(
            shape, self.is_varying, self.buffer, self.origin, self.strides[-1] if self.strides else 1
        )
        reads = dataclasses.replace(reshaped.reads, reindexed_buffers=self.reads.reindexed_buffers)
        return dataclasses.replace(reshaped, reads=reads)

    def get_subview(self, start: Indices, shape: Shape, steps: Shape | None = None) -> MemRef:
        steps = steps or (1,) * len(shape)
        stepped_axes = frozenset(axis for axis, step in enumerate(steps) if step > 1)
        strides = tuple(stride * step for stride, step in zip(self.strides, steps, strict=True))
        is_dense = not stepped_axes and (math.prod(shape) <= 1 or _find_element_stride(shape, strides) == strides[-1])
        reads = ReadPattern(self.reads.buffers, self.reads.buffers, self.reads.strided_axes | stepped_axes, is_dense)
        is_varying = self.is_varying or get_width(*start) > 1
        return MemRef(shape, self.dtype, is_varying, reads, self.buffer, self.get_offset(start), strides)

    def get_offset(self, indices: Indices) -> Index:
        return self.origin + linearize_indices(indices, self.strides)

    def _locate(self, builder: IRBuilder, indices: Indices) -> Access:
        return locate_element(builder, self.buffer, self.origin, self.shape, self.strides, indices)

    def read(self, builder: IRBuilder, indices: Indices) -> Operand:
        return builder.emit_cached((self, indices), lambda: [self.reload(builder, indices)])[0]

    def reload(self, builder: IRBuilder, indices: Indices) -> Operand:
        """Read what the buffer holds now, which a `write` may have changed."""
        return emit_load(builder, self._locate(builder, indices))

    def write(self, builder: IRBuilder, indices: Indices, x: Operand, mask: Operand | None = None) -> None:
        emit_store(builder, self._locate(builder, indices), x, mask)

    def create_next_version(self) -> MemRef:
        """Return the array that this memory holds after a `write`. It shares no cached reads with this one."""
        return dataclasses.replace(self)


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray(Array):
    """Its elements are computed where they are read, which fuses it into its user's loop."""

    emit_element: Callable[[Indices], Operand]

    @classmethod
    def create(
        cls, value: Value, is_varying: bool, reads: ReadPattern, emit_element: Callable[[Indices], Operand]
    ) -> LazyArray:
        return cls(value.shape, value.dtype, is_varying, reads, emit_element)

    def read(self, builder: IRBuilder, indices: Indices) -> Operand:
        return builder.emit_cached((self, indices), lambda: [self.emit_element(indices)])[0]


@dataclasses.dataclass(frozen=True, eq=False)
class TiledArray:
    """The result of a dot that has not been computed yet. `emit_tile` computes the elements of one step of `nest`."""

    nest: LoopNest
    emit_tile: Callable[[list[Indices]], Operands]

    def prepare_tile(self, builder: IRBuilder, tile: list[Indices]) -> None:
        """Compute the elements at `tile` together, for the reads that follow in the same scope."""
        for indices, element in zip(tile, self.emit_tile(tile), strict=True):
            builder.emit_cached((self, indices), functools.partial(list, [element]))

    def read(self, builder: IRBuilder, indices: Indices) -> Operand:
        return builder.emit_cached((self, indices), lambda: self.emit_tile([indices]))[0]


@dataclasses.dataclass(frozen=True, eq=False)
class SplatArray(Array):
    """All elements are equal. Unless it `is_initialized`, each is written before it is read."""

    element: Operand
    is_initialized: bool = True

    @classmethod
    def create(cls, shape: Shape, element: Operand, is_initialized: bool = True) -> SplatArray:
        return cls(shape, element.dtype, element.width > 1, _NO_READS, element, is_initialized)

    def read(self, builder: IRBuilder, indices: Indices) -> Operand:
        return self.element
