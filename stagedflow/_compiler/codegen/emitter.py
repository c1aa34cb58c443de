"""Emits the operations of a block. It tracks the array behind each value, and which buffers may be overwritten."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set

import numpy as np

from stagedflow._compiler.codegen.arrays import Array, LazyArray, MemRef, RegisterArray, SplatArray
from stagedflow._compiler.codegen.copies import Copy, can_share_loop, emit_copies
from stagedflow._compiler.codegen.scratch import ScratchAllocator
from stagedflow._compiler.errors import UnsupportedError
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.indices import as_index, create_lane_index
from stagedflow._compiler.loops.ir import BLOCK_INDEX, THREAD_INDEX, Buffer, Operand, Operands
from stagedflow._compiler.target import TargetDescription
from stagedflow._compiler.tensor.ir import Block, Op, Shape, Value
from stagedflow._compiler.tensor.storage import MAX_ARRAYS_PER_LOOP, fits_in_registers

Rule = Callable[["KernelEmitter", Op], Sequence[Array]]
_MAX_ON_CHIP_ELEMENTS_PER_THREAD = 64


@dataclasses.dataclass(frozen=True)
class LaneState:
    """`varying` values have `width` lanes. `mask` has the active ones, and is None if all are active."""

    width: int
    varying: Set[Value]
    mask: Operand | None = None


class KernelEmitter:
    def __init__(
        self,
        builder: IRBuilder,
        target: TargetDescription,
        rules: Mapping[str, Rule],
        lanes: LaneState,
        interleaved_threads: int = 1,
    ) -> None:
        self.builder, self.target, self.rules, self.lanes = builder, target, rules, lanes
        self.scratch = ScratchAllocator(interleaved_threads)
        # The result buffers in which some values can be computed directly.
        self.destinations: dict[Value, MemRef] = {}
        # Where a failed batch element records its error.
        self.status: MemRef | None = None
        # The branches of a math function are for rare arguments.
        self.in_math_function = False
        # CPU threads may share the parallel loops.
        self.has_cpu_threads = False
        self.uses_tensor_cores = False
        self._arrays: dict[Value, Array] = {}
        self._buffer_users: dict[Value, Array] = {}
        # The last array that covered each buffer in its own order.
        self._whole_views: dict[Buffer, MemRef] = {}
        # The block being emitted, and the values whose lifetime ends within it.
        self.block = Block([], [], [])
        self._owned: set[Value] = set()

    def __getitem__(self, value: Value) -> Array:
        return self._arrays[value]

    def __setitem__(self, value: Value, array: Array) -> None:
        self._arrays[value] = array
        self._buffer_users.pop(value, None)
        if array.reads.buffers:
            self._buffer_users[value] = array
        if isinstance(array, MemRef) and not array.reads.reindexed_buffers:
            self._whole_views[array.buffer] = array

    def read_scalar(self, value: Value) -> Operand:
        return self[value].read(self.builder, ())

    @contextlib.contextmanager
    def use_lanes(self, lanes: LaneState) -> Iterator[None]:
        outer, self.lanes = self.lanes, lanes
        yield
        self.lanes = outer

    def use_mask(self, mask: Operand | None) -> contextlib.AbstractContextManager[None]:
        return self.use_lanes(dataclasses.replace(self.lanes, mask=mask))

    def emit_block(self, block: Block, owned: Iterable[Value]) -> list[Array]:
        """Emit `block`, whose arguments are already set. It may overwrite the buffers of the `owned` values."""
        outer = self.block, self._owned
        self.block, self._owned = block, set(owned)
        self._release([value for value in self._owned if value not in block.users])
        for op in block.ops:
            self.builder.location = op.location or self.builder.location
            with self.scratch.enter_pin_scope():
                for value, array in zip(op.results, self.rules[op.name](self, op), strict=True):
                    if value in block.users:
                        self[value] = self.promote_to_registers(array)
                        self._owned.add(value)
            self._release([value for value in op.inputs if self.is_last_use(op, value)])
        results = [self[value] for value in block.results]
        self.scratch.pin(buffer for array in results for buffer in array.reads.buffers)
        self._release(list(self._owned))
        self.block, self._owned = outer
        return results

    def emit_scalar_block(
        self, block: Block, args: Operands, captured: Mapping[Value, Array] | None = None
    ) -> Operands:
        """Emit a block from scalars to scalars, on operands of any width."""
        for value, array in (
            *zip(block.args, map(RegisterArray.from_scalar, args), strict=True),
            *(captured or {}).items(),
        ):
            self[value] = array
        return [array.read(self.builder, ()) for array in self.emit_block(block, block.args)]

    def is_last_use(self, op: Op, value: Value) -> bool:
        return value in self._owned and self.block.users[value][-1] is op

    def _release(self, values: Iterable[Value]) -> None:
        for value in values:
            self._owned.discard(value)
            self._arrays.pop(value, None)
            self._buffer_users.pop(value, None)

    def get_vector_width(self, dtype: np.dtype) -> int:
        """Return how many elements of a uniform array fill a SIMD register."""
        return max(1, self.target.vector_bytes // max(4, dtype.itemsize))

    def fits_in_registers(self, shape: Shape, is_varying: bool) -> bool:
        return fits_in_registers(shape, self.target.vector_bytes > 4 and not is_varying)

    def promote_to_registers(self, array: Array) -> Array:
        """Return `array` in registers if it fits, and otherwise as it is."""
        if isinstance(array, RegisterArray) or not self.fits_in_registers(array.shape, array.is_varying):
            return array
        return RegisterArray.create(array, array.read_all(self.builder))

    def make_indexable(self, array: Array) -> Array:
        """Return `array` in a representation that a loop can index."""
        if not (isinstance(array, RegisterArray) and array.size):
            return array
        if len(set(array.elements)) == 1:
            return SplatArray.create(array.shape, array.elements[0])
        if self.builder.module.block_count == 1:
            return self.copy_to_scratch(array)
        copy = self.allocate_per_block(array.shape, array.dtype)
        self.emit_copy(copy, array)
        return copy

    def allocate_per_block(self, shape: Shape, dtype: np.dtype) -> MemRef:
        """Return an array of which each block of a group has its own, so that no block waits for another."""
        block_count, size = self.builder.module.block_count, math.prod(shape)
        buffer = self.allocate((block_count * size,), dtype, False).buffer
        whole = MemRef.create(shape, False, buffer, as_index(BLOCK_INDEX) * size if block_count > 1 else 0)
        # Nothing is computed in place in a subview, which here would leave each block with only a part of it.
        return whole.get_subview((0,) * len(shape), shape)

    def allocate(self, shape: Shape, dtype: np.dtype, is_varying: bool) -> MemRef:
        """The copies of an element, for the lanes of a tile or for interleaved threads, are adjacent."""
        if self.builder.is_divergent:
            raise UnsupportedError("each thread of a group would need an array of its own")
        width, threads = self.lanes.width if is_varying else 1, self.scratch.interleaved_threads
        origin = create_lane_index(width) + (as_index(THREAD_INDEX) * width if threads > 1 else 0)
        live_buffers = (buffer for array in self._buffer_users.values() for buffer in array.reads.buffers)
        buffer = self.scratch.allocate(dtype, math.prod(shape) * width * threads, live_buffers)
        return MemRef.create(shape, is_varying, buffer, origin, width * threads)

    def copy_to_scratch(self, array: Array) -> MemRef:
        self.scratch.pin(array.reads.buffers)
        copy = self.allocate(array.shape, array.dtype, array.is_varying)
        self.emit_copy(copy, array)
        return copy

    def emit_copy(self, destination: MemRef, source: Array, mask: Operand | None = None) -> None:
        self.emit_copies([(destination, source)], mask)

    def emit_copies(self, copies: Sequence[Copy], mask: Operand | None = None) -> None:
        """Copies of one shape share a loop, and so compute the elements that they have in common once."""
        while copies:
            first, *others = copies
            group = [first, *(copy for copy in others if can_share_loop(first, copy))][:MAX_ARRAYS_PER_LOOP]
            emit_copies(self.builder, group, min(self.get_vector_width(x.dtype) for x, _ in group), mask)
            copies = [copy for copy in others if copy not in group]

    def _may_overwrite(self, op: Op, value: Value) -> bool:
        return self.is_last_use(op, value) and op.inputs.count(value) == 1

    def _try_claim_buffer(self, op: Op, value: Value, view: MemRef) -> bool:
        """Return whether `op` may overwrite `view`, which `value` reads. Other values that read it are copied first."""
        if not (view.buffer.is_writable and self._may_overwrite(op, value)):
            return False
        readers = self._buffer_users.items()
        aliases = [x for x, other in readers if x is not value and view.buffer in other.reads.buffers]
        if not self._owned.issuperset(aliases) or sum(x.size for x in aliases) >= value.size:
            return False
        for alias in aliases:
            self[alias] = self.copy_to_scratch(self[alias])
        self.scratch.pin([view.buffer])
        return True

    def try_reuse_buffer(self, op: Op, value: Value, is_varying: bool) -> MemRef | None:
        """Return the memory of `value` if `op` may overwrite it."""
        array = self[value]
        if not isinstance(array, MemRef) or array.is_varying != is_varying or array.reads.reindexed_buffers:
            return None
        return array if self._try_claim_buffer(op, value, array) else None

    def try_compute_in_place(self, op: Op, value: Value, is_varying: bool) -> MemRef | None:
        """Store a lazy `value` over an array that it reads elementwise, if `op` may overwrite that."""
        array = self[value]
        buffers = array.reads.buffers - array.reads.reindexed_buffers if isinstance(array, LazyArray) else set()
        for view in (view for buffer, view in list(self._whole_views.items()) if buffer in buffers):
            is_compatible = (view.shape, view.dtype, view.is_varying) == (array.shape, array.dtype, is_varying)
            if is_compatible and self._try_claim_buffer(op, value, view):
                self.emit_copy(view, array, self.lanes.mask)
                return view.create_next_version()
        return None

    def get_writable_buffer(self, op: Op, value: Value, result: Value, is_varying: bool) -> MemRef:
        """Return a writable buffer initialized from `value`, reusing its buffer if `op` is the last use."""
        source, destination = self[value], self.destinations.get(result)
        reused = self.try_reuse_buffer(op, value, is_varying)
        if reused is None and destination is None:
            reused = self.try_compute_in_place(op, value, is_varying)
        if reused is not None:
            self._release([value])
            return reused
        is_initialized = not isinstance(source, SplatArray) or source.is_initialized
        # The lanes of a result buffer may be far apart, which is slow for an array that is read again.
        # Only scratch memory can be on a GPU's chip.
        prefers_scratch = is_varying or 1 < self.builder.thread_count >= value.size / _MAX_ON_CHIP_ELEMENTS_PER_THREAD
        if destination is None or destination.is_varying != is_varying or (prefers_scratch and is_initialized):
            destination = self.allocate(value.shape, value.dtype, is_varying)
        if is_initialized:
            self.emit_copy(destination, source)
        return destination

    def emit_parallel_copy(self, destinations: Sequence[MemRef], sources: Sequence[Array]) -> None:
        """Copy each source to its destination in the active lanes, as if all sources were read first."""
        pending = {
            destination: x
            for destination, x in zip(destinations, sources, strict=True)
            if not (isinstance(x, MemRef) and x.buffer is destination.buffer and not x.reads.reindexed_buffers)
        }

        def find_group(first: MemRef) -> list[MemRef]:
            """Return the destinations of a loop with `first` that no source reads later, or at other indices."""
            group = [x for x in pending if x is first or can_share_loop((first, pending[first]), (x, pending[x]))]
            group = group[:MAX_ARRAYS_PER_LOOP] if first in group[:MAX_ARRAYS_PER_LOOP] else [first]
            while True:
                reads = (x.reads.reindexed_buffers if key in group else x.reads.buffers for key, x in pending.items())
                conflicts = frozenset().union(*reads)
                if not any(x.buffer in conflicts for x in group):
                    return group
                group = [x for x in group if x.buffer not in conflicts]

        while pending:
            if group := next(filter(None, map(find_group, pending)), None):
                self.emit_copies([(destination, pending.pop(destination)) for destination in group], self.lanes.mask)
            else:  # a cycle, which a temporary copy breaks
                buffers = {destination.buffer for destination in pending}
                destination = next(key for key, x in pending.items() if not buffers.isdisjoint(x.reads.buffers))
                pending[destination] = self.copy_to_scratch(pending[destination])
