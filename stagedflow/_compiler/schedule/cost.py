"""The terms of a kernel in its target's cost model, which also prices XLA's loop.

Neither side counts the page faults of its results, which are the same for both.
"""

import math
import weakref

from stagedflow._compiler.codegen.tile import get_pointer_name
from stagedflow._compiler.frontend import type_legalization
from stagedflow._compiler.kernel import Kernel, get_buffer_batch_axes, get_buffer_values
from stagedflow._compiler.loops.locality import estimate_missed_bytes
from stagedflow._compiler.schedule.candidates import find_stacked_buffers
from stagedflow._compiler.schedule.gpu_cost import count_gpu_terms
from stagedflow._compiler.schedule.schedule import Grid
from stagedflow._compiler.tensor.storage import has_vectorizable_rows
from stagedflow._cost.cpu import count_fresh_bytes
from stagedflow._cost.model import TermCounts
from stagedflow._ir.batched_program import BatchedProgram

# The least work that is worth waking a thread for.
_MIN_SECONDS_PER_WORKER = 2e-5
# The transpose of a time-major array mostly merges with that of `vmap`, or cancels one in a gradient's other pass.
_UNMERGED_FRACTION = 0.1
_MISS_TERMS = ("kernel_l2_bytes", "kernel_l3_bytes", "kernel_dram_bytes")
_terms_by_kernel = weakref.WeakKeyDictionary[Kernel, TermCounts]()


def _count_instruction_terms(kernel: Kernel) -> TermCounts:
    statistics = kernel.statistics
    return TermCounts({f"kernel_{unit}": count for unit, count in statistics.counts.items()} | statistics.library_terms)


def estimate_tile_seconds(kernel: Kernel) -> float:
    """Estimate the time of one tile whose data is in the first-level cache."""
    return kernel.backend.cost_model.to_seconds(_count_instruction_terms(kernel))


def count_workers(tile_seconds: float, grid: Grid, core_count: int) -> int:
    """Return the number of CPU threads that run a kernel from its start."""
    return max(1, min(core_count, grid.whole_tile_count, int(grid.tile_count * tile_seconds / _MIN_SECONDS_PER_WORKER)))


def _find_time_major_buffers(kernel: Kernel) -> list[bool]:
    """Return whether each buffer is the xs or ys of a vmapped scan with short rows, and has the batch on axis 1."""
    source = kernel.source
    are_stacked = type_legalization.repeat_for_components(source.jaxpr, find_stacked_buffers(source.jaxpr))
    buffers = zip(get_buffer_values(kernel.program), get_buffer_batch_axes(source), are_stacked, strict=True)
    return [
        is_stacked and not source.is_tiling and 1 in axes and not has_vectorizable_rows(value.shape[1:])
        for value, axes, is_stacked in buffers
    ]


def _count_copy_terms(kernel: Kernel) -> TermCounts:
    """Count XLA's copies of operands into the kernel's layouts and types, and of results out of them."""
    terms, jaxpr, schedule = TermCounts(), kernel.source.jaxpr, kernel.schedule
    component_counts = [type_legalization.count_components(aval) for aval in (*jaxpr.in_avals, *jaxpr.out_avals)]
    are_complex = type_legalization.repeat_for_components(jaxpr, [count > 1 for count in component_counts])
    buffers = zip(get_buffer_values(kernel.program), schedule.layouts, kernel.permutations, are_complex, strict=True)
    for (value, layout, permutation, is_complex), is_time_major in zip(
        buffers, _find_time_major_buffers(kernel), strict=True
    ):
        shape = layout.get_shape(schedule.grid, value.shape)
        axes = [axis for axis, size in zip(permutation, shape, strict=True) if size > 1]
        if is_complex or axes != sorted(axes):
            count = math.prod(shape) * (_UNMERGED_FRACTION if is_time_major and not is_complex else 1)
            is_transposed = bool(axes) and axes[-1] != max(axes)
            terms["kernel_transposed_elements" if is_transposed else "kernel_copied_elements"] += count
            terms["kernel_fresh_bytes"] += count_fresh_bytes(int(count * value.dtype.itemsize))
    return terms


def estimate_copy_seconds(kernel: Kernel) -> float:
    return kernel.backend.cost_model.to_seconds(_count_copy_terms(kernel))


def _count_memory_terms(kernel: Kernel, tile_count: int) -> TermCounts:
    """Count the memory traffic of a CPU worker that runs `tile_count` tiles."""
    cache_bytes, schedule, grid = kernel.backend.target.cache_bytes, kernel.schedule, kernel.schedule.grid
    terms = TermCounts(
        zip(_MISS_TERMS, estimate_missed_bytes(kernel.code.function, tile_count, cache_bytes), strict=True)
    )
    for i, (value, layout) in enumerate(zip(get_buffer_values(kernel.program), schedule.layouts, strict=True)):
        buffer_bytes = math.prod(layout.get_shape(grid, value.shape)) * value.dtype.itemsize
        # XLA copies an aliased operand unless it is donated, as it does for its own loop's carry.
        if any(alias.operand == i for alias in schedule.aliases):
            terms["xla_copied_elements"] += buffer_bytes / 4
        # The hardware prefetcher does not follow a tile from one contiguous run of its elements to the next.
        if buffer_bytes > cache_bytes[1] and (layout.minor or layout.interleaved):
            run_length = grid.width if layout.minor else math.prod(value.shape[layout.interleaved[-1][1] :])
            accessed_elements = min(value.size * grid.width, kernel.statistics.accessed_elements[get_pointer_name(i)])
            terms["kernel_strided_runs"] += tile_count * accessed_elements / run_length
    return terms


def _count_cpu_terms(kernel: Kernel) -> TermCounts:
    grid, statistics = kernel.schedule.grid, kernel.statistics
    worker_count = count_workers(estimate_tile_seconds(kernel), grid, kernel.backend.target.core_count)
    tile_count = math.ceil(grid.tile_count / worker_count)
    terms = _count_memory_terms(kernel, tile_count)
    terms.add(_count_instruction_terms(kernel), tile_count)
    terms["kernel_tiles"] = tile_count
    # Random accesses to a large table wait for memory in a kernel as they do in XLA.
    miss_count = kernel.backend.cost_model.count_xla_terms(kernel.source)["xla_cache_misses"]
    terms["kernel_cache_misses"] = miss_count / worker_count
    terms["kernel_parallel_launch"] = max(worker_count, kernel.code.thread_count) > 1
    terms["kernel_fresh_bytes"] = count_fresh_bytes(worker_count * kernel.code.scratch_bytes)
    if worker_count > 1:  # two logical cores may be the hardware threads of one physical core
        terms["kernel_parallel_cycles"] = tile_count * (statistics.cycles - statistics.counts.get("stall_cycles", 0))
    return terms


def count_kernel_terms(kernel: Kernel) -> TermCounts:
    if kernel not in _terms_by_kernel:
        _terms_by_kernel[kernel] = _count_terms(kernel)
    return TermCounts(_terms_by_kernel[kernel])


def _count_terms(kernel: Kernel) -> TermCounts:
    terms = count_gpu_terms(kernel) if kernel.backend.target.has_thread_blocks else _count_cpu_terms(kernel)
    terms.add(_count_copy_terms(kernel))
    terms["kernel_launch"] += 1
    return terms


def estimate_kernel_seconds(kernel: Kernel) -> float:
    return kernel.backend.cost_model.to_seconds(count_kernel_terms(kernel))


def estimate_dot_seconds(kernel: Kernel) -> float:
    """Estimate the time of a CPU kernel's fused multiply-adds and its calls of LAPACK."""
    terms = count_kernel_terms(kernel)
    return kernel.backend.cost_model.to_seconds(
        {name: terms[name] for name in ("kernel_fma", *kernel.statistics.library_terms)}
    )


def estimate_shared_seconds(kernel: Kernel, baseline: BatchedProgram) -> float:
    """Estimate the time that `kernel` and XLA's loop both spend on starting, copying their carries and LAPACK."""
    model = kernel.backend.cost_model
    xla_terms, terms = model.count_xla_terms(baseline), count_kernel_terms(kernel)
    shared_terms = {term: min(count, xla_terms[term]) for term, count in terms.items() if term in xla_terms}
    return model.to_seconds({**shared_terms, "kernel_launch": 1})
