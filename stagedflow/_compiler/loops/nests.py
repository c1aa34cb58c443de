"""Loop nests over the indices of a shape: sequential and vectorized, or divided among a group of GPU threads.

All threads of a group run the whole program, so they hold the same values in registers and take the same branches. They
diverge only in a divergent region, such as a parallel loop.
"""

import dataclasses
import math
from collections.abc import Callable

from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.chunks import Chunk, Element, emit_chunk_loop
from stagedflow._compiler.loops.indices import Indices, as_index, create_lane_index
from stagedflow._compiler.loops.ir import THREAD_INDEX, Index, Operand, Operands
from stagedflow._compiler.tensor.ir import Shape

# In instructions: the unrolled iterations of a GPU thread, and the loads and stores of each.
_MAX_UNROLLED_COST, _ACCESS_COST = 512, 4
# The loads of this many iterations are in flight together.
_MAX_BATCH_LENGTH = 4


def emit_tiled_loop(
    builder: IRBuilder,
    extent: int,
    step: int,
    state: Operands,
    emit_body: Callable[[Index, int, Operands], Operands],
    is_parallel: bool = False,
) -> Operands:
    """Emit `state = emit_body(start, length, state)` for each `step` indices below `extent`, and for the remainder."""
    count, remainder = divmod(extent, step)
    if count == 1:
        state = emit_body(0, step, state)
    elif count:
        state = builder.emit_for(count, state, lambda i, carry: emit_body(as_index(i) * step, step, carry), is_parallel)
    return emit_body(count * step, remainder, state) if remainder else state


@dataclasses.dataclass(frozen=True)
class LoopNest:
    """Visits each index of `shape` in row-major order. One axis may be vectorized, and another unrolled and jammed.

    If the body `is_idempotent`, the last vector of a row is extended backwards until its width is a power of two.
    """

    shape: Shape
    vector_axis: int | None = None
    vector_width: int = 1
    unrolled_axis: int | None = None
    unroll_factor: int = 1
    is_idempotent: bool = False
    is_parallel: bool = False
    # The loop over the vector axis is the outermost.
    is_column_major: bool = False

    @property
    def has_overlap(self) -> bool:
        """Whether some indices may be visited twice."""
        remainder = 0 if self.vector_axis is None else self.shape[self.vector_axis] % self.vector_width
        return self.is_idempotent and remainder.bit_count() > 1

    def emit_fold(
        self, builder: IRBuilder, emit_body: Callable[[list[Indices], Operands], Operands], state: Operands
    ) -> Operands:
        """Emit `state = emit_body(indices, state)`, where `indices` has an entry for each unrolled iteration."""
        order = sorted(range(len(self.shape)), key=lambda axis: not (self.is_column_major and axis == self.vector_axis))

        def emit_axis(depth: int, outer: list[Indices], state: Operands) -> Operands:
            if depth == len(order):
                return emit_body([tuple(indices[order.index(i)] for i in range(depth)) for indices in outer], state)
            axis = order[depth]
            extent, is_vectorized = self.shape[axis], axis == self.vector_axis

            def emit_step(start: Index, length: int, state: Operands) -> Operands:
                if is_vectorized and self.is_idempotent and (padded := 1 << (length - 1).bit_length()) <= extent:
                    start, length = start + (length - padded), padded
                inner = [start + create_lane_index(length)] if is_vectorized else [start + i for i in range(length)]
                return emit_axis(depth + 1, [(*indices, index) for indices in outer for index in inner], state)

            step = self.vector_width if is_vectorized else self.unroll_factor if axis == self.unrolled_axis else 1
            return emit_tiled_loop(builder, extent, step, state, emit_step, self.is_parallel)

        return emit_axis(0, [()], state) if all(self.shape) else state

    def emit_for_each(self, builder: IRBuilder, emit_body: Callable[[Indices], None]) -> None:
        def emit_unrolled(unrolled: list[Indices], state: Operands) -> Operands:
            for indices in unrolled:
                emit_body(indices)
            return state

        self.emit_fold(builder, emit_unrolled, [])


def emit_parallel_for(
    builder: IRBuilder, nest: LoopNest, emit_body: Callable[[Indices], None], body_cost: int = _MAX_UNROLLED_COST
) -> None:
    """Emit independent iterations of `body_cost` instructions. A group divides them, and one thread runs `nest`."""
    if builder.thread_count == 1 or math.prod(nest.shape) <= 1:
        return dataclasses.replace(nest, is_parallel=True).emit_for_each(builder, emit_body)
    chunk = Chunk.create(nest.shape, builder.module.block_count)
    emit_chunk_for_each(builder, chunk, lambda element: emit_body(element.indices), body_cost)


def emit_chunk_for_each(builder: IRBuilder, chunk: Chunk, emit_body: Callable[[Element], None], body_cost: int) -> None:
    """Emit a divergent region in which consecutive threads of each block have consecutive elements of its chunk."""

    def emit_elements(elements: list[Element], exists: Operand, fraction: float, state: Operands) -> Operands:
        def emit_batch() -> Operands:
            with builder.defer_writes():
                for element in elements:
                    emit_body(element)
            return state

        return builder.emit_if(exists, emit_batch, state, fraction)

    max_unroll = get_max_unroll(body_cost)
    start, stride, batch_length = as_index(THREAD_INDEX), builder.module.block_size, min(max_unroll, _MAX_BATCH_LENGTH)
    with builder.enter_divergent_region():
        emit_chunk_loop(builder, chunk, start, stride, [], emit_elements, batch_length, max_unroll)


def emit_on_one_thread(builder: IRBuilder, emit_body: Callable[[], None]) -> None:
    chunk = Chunk.create((1, 1), builder.module.block_count)
    emit_chunk_for_each(builder, chunk, lambda element: emit_body(), _MAX_UNROLLED_COST)


def get_max_unroll(body_cost: int) -> int:
    """Return how many iterations of a GPU thread are unrolled. Only then can their elements stay in registers."""
    return max(1, _MAX_UNROLLED_COST // (body_cost + _ACCESS_COST))
