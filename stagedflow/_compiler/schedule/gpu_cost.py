"""The terms of a GPU kernel: the longer of one warp's latency and the throughput of its multiprocessor."""

import math

from stagedflow._compiler.kernel import Kernel
from stagedflow._compiler.loops.warp_simulation import simulate_warp
from stagedflow._cost.model import TermCounts

# The slowdown of an instruction whose operand is spilled.
_SPILL_SLOWDOWN = 10
# A thread has at least this many registers, besides those of its live values.
_BASE_REGISTER_COUNT = 16
_MAX_BLOCKS_PER_CORE, _MAX_THREADS_PER_CORE = 32, 2048


def get_spilled_fraction(kernel: Kernel) -> float:
    """Return the fraction of a thread's values that do not fit in registers, where the most are live."""
    register_count = kernel.backend.target.count_thread_registers(kernel.schedule.block_size)
    return max(0.0, 1 - register_count / max(1, kernel.live_register_count))


def _count_resident_blocks(kernel: Kernel) -> int:
    """Return how many blocks fit in one multiprocessor."""
    target, block_size = kernel.backend.target, max(kernel.schedule.block_size, kernel.backend.target.warp_size)
    register_count = min(target.register_count, kernel.live_register_count + _BASE_REGISTER_COUNT)
    by_registers = target.registers_per_core // (register_count * block_size)
    by_shared_memory = target.shared_memory_bytes // max(1, kernel.code.shared_memory_bytes)
    return max(1, min(by_registers, by_shared_memory, _MAX_BLOCKS_PER_CORE, _MAX_THREADS_PER_CORE // block_size))


def count_gpu_terms(kernel: Kernel) -> TermCounts:
    target, schedule, terms = kernel.backend.target, kernel.schedule, TermCounts()
    warp = simulate_warp(kernel.code.module, kernel.code.function, target.warp_size, schedule.tiles_per_block > 1)
    block_count = math.ceil(schedule.grid.tile_count / schedule.tiles_per_block) * schedule.blocks_per_tile
    launched_count = max(1, kernel.group_count) * schedule.blocks_per_tile
    resident_count = min(launched_count, target.core_count * _count_resident_blocks(kernel))
    warps_per_block, slowdown = (
        math.ceil(schedule.block_size / target.warp_size),
        1 + _SPILL_SLOWDOWN * get_spilled_fraction(kernel),
    )
    wave_count = max(1.0, block_count / resident_count)
    warps_per_core = warps_per_block * wave_count * math.ceil(resident_count / target.core_count)
    latency_cycles, throughput_cycles = wave_count * warp.latency_cycles, warps_per_core * warp.issue_cycles
    terms["kernel_cycles"] = slowdown * math.hypot(latency_cycles, throughput_cycles)
    terms["kernel_memory_bytes"] = warp.streamed_bytes * warps_per_block * block_count
    barrier_term = "kernel_cluster_barrier" if schedule.is_cluster else "kernel_grid_barrier"
    terms[barrier_term] = wave_count * warp.group_barrier_count
    terms["kernel_cooperative_launch"] = schedule.blocks_per_tile > 1 and not schedule.is_cluster
    return terms
