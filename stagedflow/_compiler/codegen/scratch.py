"""Assigns offsets in a tile's scratch memory during code generation, so that a kernel allocates nothing."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np

from stagedflow._compiler.loops.ir import SCRATCH_POINTER, Buffer
from stagedflow._compiler.loops.locality import CACHE_LINE_BYTES


class ScratchAllocator:
    """The scratch memory of `interleaved_threads` threads is interleaved, so that their accesses coalesce."""

    def __init__(self, interleaved_threads: int = 1) -> None:
        self.size_bytes, self.interleaved_threads = 0, interleaved_threads
        self._alignment = max(CACHE_LINE_BYTES, 8 * interleaved_threads)
        # Those threads are not synchronized, so a byte must stay with one thread, and so with one element size.
        self._interleaved: list[Buffer] = []
        self._pinned: list[Buffer] = []

    def _align(self, offset: int) -> int:
        return -(-offset // self._alignment) * self._alignment

    def allocate(self, dtype: np.dtype, size: int, live_buffers: Iterable[Buffer]) -> Buffer:
        """Return a pinned buffer in the first gap that is large enough."""
        incompatible = (buffer for buffer in self._interleaved if buffer.dtype.itemsize != dtype.itemsize)
        occupied = (*live_buffers, *self._pinned, *incompatible)
        offset = 0
        for start, end in sorted({(x.offset_bytes, x.end_bytes) for x in occupied if x.base == SCRATCH_POINTER}):
            if offset + size * dtype.itemsize <= start:
                break
            offset = max(offset, self._align(end))
        buffer = Buffer(SCRATCH_POINTER, dtype, size, offset)
        self.size_bytes = max(self.size_bytes, self._align(buffer.end_bytes))
        self.pin([buffer])
        self._interleaved += [buffer] * (self.interleaved_threads > 1)
        return buffer

    def pin(self, buffers: Iterable[Buffer]) -> None:
        """Keep `buffers` allocated until the end of the innermost `enter_pin_scope()`."""
        self._pinned += buffers

    @contextlib.contextmanager
    def enter_pin_scope(self) -> Iterator[None]:
        pinned_count = len(self._pinned)
        yield
        del self._pinned[pinned_count:]
