"""The order in which the terms of one reduction or dot are accumulated.

Whether an operand is fused or stored depends on its other users, so it must not set the order of a floating-point sum.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Set

import numpy as np

from stagedflow._compiler.codegen.arrays import MemRef
from stagedflow._compiler.loops.arithmetic import emit_arithmetic, get_identity
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.indices import Indices, create_lane_index
from stagedflow._compiler.loops.ir import Index, Operand, Operands
from stagedflow._compiler.loops.nests import LoopNest, emit_tiled_loop
from stagedflow._compiler.tensor.ir import Op, Shape, Value, find_minor_axis, is_float
from stagedflow._compiler.tensor.operations import FIXED_ORDER

# A longer sum of floats is made of partial sums, so that its error grows slowly, as XLA's does.
MAX_SEQUENTIAL_TERMS = 512
_PARTIAL_SUMS_PER_LEVEL = 32
# In a fixed order, the terms of a long innermost axis go to this many partial sums in turn.
_INTERLEAVED_SUM_COUNT, MIN_INTERLEAVED_LENGTH = 8, 32


def is_order_dependent(name: str, dtype: np.dtype) -> bool:
    return name in ("add", "multiply") and is_float(dtype)


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """The associative operation `name`, in `dtype`, over a term for each index of `extents`.

    `emit_step(accumulator, result_indices, term_indices)` adds one term.
    """

    builder: IRBuilder
    name: str
    dtype: np.dtype
    emit_step: Callable[[Operand, Indices, Indices], Operand]
    extents: Shape
    # Each accumulator is a vector along this axis of `extents`.
    vector_axis: int | None = None
    vector_width: int = 1
    # `vector_axis` and `vector_width` are set by the shape, and so are the same in every schedule.
    has_fixed_order: bool = False
    # Each element of those vectors is a value of its own, because the SIMD lanes are used for another axis.
    is_scalarized: bool = False

    def with_order_of(self, op: Op) -> Accumulation:
        if FIXED_ORDER not in op.attributes or not is_order_dependent(self.name, self.dtype):
            return self
        axis = find_minor_axis(self.extents)
        if axis is None or self.extents[axis] < MIN_INTERLEAVED_LENGTH:
            return dataclasses.replace(self, has_fixed_order=True)
        return dataclasses.replace(
            self, vector_axis=axis, vector_width=_INTERLEAVED_SUM_COUNT, has_fixed_order=True, is_scalarized=True
        )

    def combine(self, a: Operand, b: Operand) -> Operand:
        return emit_arithmetic(self.builder, self.name, a, b)

    def combine_partial_sums(self, sums: Operands) -> Operand:
        """Combine `sums` in the same tree as `combine_lanes`."""
        if len(sums) == 1:
            return sums[0]
        half = len(sums) // 2
        paired = self.combine_partial_sums(list(map(self.combine, sums[:half], sums[half : 2 * half])))
        return self.combine(paired, sums[-1]) if len(sums) % 2 else paired

    def combine_lanes(self, x: Operand) -> Operand:
        if x.width == 1:
            return x
        half, extract = x.width // 2, lambda lanes: self.builder.emit_shuffle(x, lanes)
        paired = self.combine_lanes(self.combine(extract(range(half)), extract(range(half, 2 * half))))
        return self.combine(paired, extract([x.width - 1])) if x.width % 2 else paired

    def combine_lanes_of_each(self, vectors: Operands) -> Operands:
        """Like `combine_lanes` of each vector, but several vectors share each shuffle and each addition."""
        width = vectors[0].width
        if width.bit_count() > 1 or len(vectors) == 1 or any(x.width != width for x in vectors):
            return list(map(self.combine_lanes, vectors))
        term_count = width
        while term_count > 1 and len(vectors) % 2 == 0:
            term_count //= 2
            low, high = (tuple(i for i in range(2 * width) if i // term_count % 2 == half) for half in (0, 1))
            shuffle = lambda pair, lanes: self.builder.emit_pure(
                "shuffle", pair[0].dtype, width, *pair, attribute=lanes
            )
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.combine(shuffle(pair, low), shuffle(pair, high)) for pair in pairs]
        groups = ((x, range(start, start + term_count)) for x in vectors for start in range(0, width, term_count))
        return [self.combine_lanes(self.builder.emit_shuffle(x, lanes)) for x, lanes in groups]

    def emit_results(
        self, results: list[Indices], width: int, allocate_partials: Callable[[Shape], MemRef] | None = None
    ) -> Operands:
        """Return the accumulated value at each index in `results`. Each term has `width` lanes.

        With `allocate_partials`, a parallel loop stores the outermost partial sums. They are added in the same order.
        """
        return self._emit_range(results, width, (0,) * len(self.extents), self.extents, allocate_partials)

    def _find_split(self, extents: Shape, is_parallel: bool) -> tuple[int, int] | None:
        """Return the axis along which `extents` is accumulated in chunks, and their length."""
        axis, width = self.vector_axis, self.vector_width
        if axis is not None and extents[axis] > width and extents[axis] % width:
            return axis, extents[axis] - extents[axis] % width
        step_counts = [-(-n // width) if i == axis else n for i, n in enumerate(extents)]
        is_split = self.name == "add" if is_order_dependent(self.name, self.dtype) else is_parallel
        if not is_split or math.prod(step_counts) <= MAX_SEQUENTIAL_TERMS:
            return None
        longest = step_counts.index(max(step_counts))
        return longest, max(1, step_counts[longest] // _PARTIAL_SUMS_PER_LEVEL) * (width if longest == axis else 1)

    def _emit_range(
        self,
        results: list[Indices],
        width: int,
        origin: Indices,
        extents: Shape,
        allocate_partials: Callable[[Shape], MemRef] | None,
    ) -> Operands:
        builder, axis = self.builder, self.vector_axis
        initial = [get_identity(self.name, self.dtype, width)] * len(results)
        if (split := self._find_split(extents, allocate_partials is not None)) is not None:
            split_axis, chunk_length = split
            chunk_count, remainder = divmod(extents[split_axis], chunk_length)

            def emit_chunk(start: Index, length: int, is_outermost: bool = False) -> Operands:
                chunk_origin = (*origin[:split_axis], origin[split_axis] + start, *origin[split_axis + 1 :])
                chunk_extents = (*extents[:split_axis], length, *extents[split_axis + 1 :])
                return self._emit_range(
                    results, width, chunk_origin, chunk_extents, allocate_partials if is_outermost else None
                )

            def add_chunk(start: Index, length: int, accumulators: Operands) -> Operands:
                return list(map(self.combine, accumulators, emit_chunk(start, length, chunk_count == 1)))

            if allocate_partials is None or chunk_count == 1:
                return emit_tiled_loop(builder, extents[split_axis], chunk_length, initial, add_chunk)
            partials, lanes = allocate_partials((chunk_count, len(results), width)), create_lane_index(width)

            def store_chunk(indices: Indices) -> None:
                for i, total in enumerate(emit_chunk(indices[0] * chunk_length, chunk_length)):
                    partials.write(builder, (*indices, i, lanes), total)

            def add_partials(chunks: list[Indices], totals: Operands) -> Operands:
                return [
                    self.combine(total, partials.read(builder, (*chunks[0], i, lanes)))
                    for i, total in enumerate(totals)
                ]

            LoopNest((chunk_count,), is_parallel=True).emit_for_each(builder, store_chunk)
            totals = LoopNest((chunk_count,)).emit_fold(builder, add_partials, initial)
            return add_chunk(chunk_count * chunk_length, remainder, totals) if remainder else totals

        def accumulate(offsets: list[Indices], accumulators: Operands) -> Operands:
            terms = [tuple(map(operator.add, origin, offset)) for offset in offsets]
            pairs = zip(accumulators, itertools.product(results, terms), strict=True)
            return [self.builder.emit_splat(self.emit_step(x, *indices), x.width) for x, indices in pairs]

        if axis is None:
            return LoopNest(extents).emit_fold(self.builder, accumulate, initial)
        count = min(self.vector_width, extents[axis])
        if self.is_scalarized:
            nest = LoopNest(extents, unrolled_axis=axis, unroll_factor=count)
            sums = nest.emit_fold(self.builder, accumulate, initial * count)
            return [self.combine_partial_sums(sums[i : i + count]) for i in range(0, len(sums), count)]
        vectors = [get_identity(self.name, self.dtype, count)] * len(results)
        vectors = LoopNest(extents, axis, self.vector_width).emit_fold(self.builder, accumulate, vectors)
        return self.combine_lanes_of_each(vectors)


@dataclasses.dataclass(frozen=True)
class Reduction:
    """`strided_axes` are those along which a term is gathered. The result's axes precede the accumulation's."""

    result: Value
    accumulation: Accumulation
    is_varying: bool
    strided_axes: Set[int]
    # The instructions in each term, besides the loads.
    term_cost: int
    emit_epilogue: Callable[[Operand], Operand]
    # The result's axes that only one operand of a dot has, for each operand. Rows along them share the other's loads.
    free_axes: tuple[Shape, ...] = ()
    # The columns in each panel of an operand that is packed.
    panel_width: int | None = None
