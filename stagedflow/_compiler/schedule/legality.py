"""Whether a kernel is correct and within the limits on its resources. Speed is no concern here."""

import dataclasses
import math

from stagedflow._compiler.errors import UnsupportedError
from stagedflow._compiler.frontend import type_legalization
from stagedflow._compiler.frontend.supported_primitives import find_unsupported_reason
from stagedflow._compiler.kernel import Kernel
from stagedflow._compiler.schedule.candidates import find_stacked_buffers
from stagedflow._compiler.schedule.cost import count_workers, estimate_tile_seconds
from stagedflow._compiler.target import TargetDescription
from stagedflow._ir import array_sizes
from stagedflow._ir.batched_program import BatchedProgram

# In instructions. It bounds the compile time, and the stack that LLVM may take for spills.
MAX_CODE_SIZE = 100_000
# Memory beyond what XLA's loop takes.
MAX_SCRATCH_BYTES = _MAX_COMPLEX_COPY_BYTES = 8 << 20
# Scratch memory that holds a gradient's checkpoints. XLA would hold as much for each batch element.
MAX_CHECKPOINT_BYTES = 1 << 30


def check_primitives(source: BatchedProgram) -> None:
    if (reason := find_unsupported_reason(source.jaxpr)) is not None:
        raise UnsupportedError(reason)


def check_buffer_count(buffer_count: int, target: TargetDescription) -> None:
    if target.max_buffer_count is not None and buffer_count > target.max_buffer_count:
        raise UnsupportedError(f"it has {buffer_count:,} arrays; the limit on a GPU is {target.max_buffer_count:,}")


def check_code_size(code_size: int) -> None:
    if code_size > MAX_CODE_SIZE:
        raise UnsupportedError(f"the kernel needs about {code_size:,} instructions; the limit is {MAX_CODE_SIZE:,}")


def check_complex_copies(source: BatchedProgram) -> None:
    """XLA copies a complex array into its components, where its own loop would use the array as it is."""
    avals, copied_bytes = (*source.jaxpr.in_avals, *source.jaxpr.out_avals), 0
    buffers = zip(avals, (*source.operands, *source.results), find_stacked_buffers(source.jaxpr), strict=True)
    for aval, batch_axes, is_stacked in buffers:
        sizes = [size for size, axis in zip(source.sizes, batch_axes, strict=True) if axis is not None]
        if type_legalization.count_components(aval) == 2 and not (sizes and is_stacked):
            copied_bytes += array_sizes.count_bytes(aval) * math.prod(sizes)
    if copied_bytes > _MAX_COMPLEX_COPY_BYTES:
        limit = f"the limit is {_MAX_COMPLEX_COPY_BYTES:,}"
        raise UnsupportedError(f"it would copy {copied_bytes:,} bytes of complex arrays into their components; {limit}")


def count_scratch_bytes(kernel: Kernel) -> int:
    """Return the global scratch memory of all CPU workers, or of one GPU block."""
    if kernel.backend.target.has_thread_blocks:
        return kernel.code.global_scratch_bytes
    worker_count = count_workers(estimate_tile_seconds(kernel), kernel.schedule.grid, kernel.backend.target.core_count)
    return kernel.code.scratch_bytes * worker_count


def check_generable(kernel: Kernel) -> None:
    """Some operations have no code under some schedules, which shows only when the code is generated."""
    _ = kernel.code


def lift_scratch_limit(kernel: Kernel) -> Kernel:
    """Return `kernel` with enough scratch memory for one thread block."""
    max_bytes = max(kernel.schedule.max_scratch_bytes, kernel.code.global_scratch_bytes)
    return dataclasses.replace(kernel, schedule=dataclasses.replace(kernel.schedule, max_scratch_bytes=max_bytes))


def check_resources(kernel: Kernel, holds_checkpoints: bool) -> None:
    check_code_size(kernel.code.code_size)
    max_bytes = MAX_CHECKPOINT_BYTES if holds_checkpoints else MAX_SCRATCH_BYTES
    max_bytes = kernel.schedule.max_scratch_bytes if kernel.backend.target.has_thread_blocks else max_bytes
    if (scratch_bytes := count_scratch_bytes(kernel)) > max_bytes:
        raise UnsupportedError(
            f"the kernel needs {scratch_bytes:,} bytes of scratch memory; the limit is {max_bytes:,}"
        )
