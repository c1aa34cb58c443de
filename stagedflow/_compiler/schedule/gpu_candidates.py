"""Proposes GPU schedules: a thread, a thread block, a cluster of blocks or the whole device for each tile."""

import dataclasses
import math
from collections.abc import Iterator

from stagedflow._compiler.codegen.tensor_cores import suits_tensor_cores
from stagedflow._compiler.kernel import Backend, Kernel, get_buffer_batch_axes, get_buffer_values
from stagedflow._compiler.schedule.candidates import find_per_element_values, get_largest_array_size, get_loop_body_ops
from stagedflow._compiler.schedule.schedule import Grid, Layout, Schedule
from stagedflow._compiler.target import TargetDescription
from stagedflow._compiler.tensor.ir import Block, Op, Value
from stagedflow._compiler.tensor.operations import FIXED_ORDER, get_contracted_extents
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS
from stagedflow._ir.batched_program import BatchAxes, BatchedProgram

MAX_GPU_THREADS = 1 << 18
# Blocks have one warp until the device is full, so that they spread over it.
_MIN_TILES_FOR_LARGE_BLOCKS, _LARGE_BLOCK_SIZE = 16384, 128
# In a block of this size each thread may have all registers. One of twice the size hides more latency.
_GROUP_BLOCK_SIZE = 256
# Global scratch memory beyond what XLA's loop would hold.
_SPARE_SCRATCH_BYTES = 8 << 20
# These access a part of an array, or none of it.
_PARTIAL_ACCESSES = ("while", "case", "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "slice", "reshape")
# The range of the elements or multiplications in a step's largest operation for which each scope may be the fastest.
_MAX_THREAD_WORK, _MAX_BLOCK_WORK, _MAX_CLUSTER_WORK = 1 << 12, 1 << 17, 1 << 19
_MIN_CLUSTER_WORK, _MIN_GRID_WORK = 1 << 11, 1 << 15
# A thread that has this much of it may gain from a larger block.
_MIN_WORK_FOR_LARGE_BLOCKS = 24


def _select_coalesced_layout(value: Value, batch_axes: BatchAxes) -> Layout:
    """With the batch as the minor axis, consecutive threads access consecutive addresses."""
    original = Layout.from_array(batch_axes, value.shape)
    if value.size <= MAX_REGISTER_ELEMENTS and original.axes == original.major:  # it is read into registers once
        return original
    return Layout(minor=tuple(sorted(original.axes)))


def _count_work(op: Op) -> int:
    if op.name == "dot_general":
        return op.results[0].size * math.prod(get_contracted_extents(op))
    return get_largest_array_size([op])


def _propose_group_sizes(size: int, work: int, tile_count: int, target: TargetDescription) -> Iterator[tuple[int, int]]:
    """Yield the blocks of a tile and the threads of a block, for arrays of up to `size` elements."""
    has_grid = work >= _MIN_GRID_WORK and tile_count == 1 and target.max_grid_size > target.max_cluster_size
    has_cluster = work >= _MIN_CLUSTER_WORK and 1 < target.max_cluster_size <= 2 * target.core_count / tile_count
    block_counts = [1] * (work <= _MAX_BLOCK_WORK or tile_count > 1 or not (has_cluster or has_grid))
    block_counts += [target.max_cluster_size] * (has_cluster and (work <= _MAX_CLUSTER_WORK or not has_grid))
    block_counts += [target.max_grid_size] * has_grid
    for block_count in block_counts:
        available = 1 << (target.core_count * target.threads_per_core // (tile_count * block_count)).bit_length()
        useful = 1 << (math.ceil(size / block_count) - 1).bit_length()
        yield block_count, max(target.warp_size, min(useful, available, _GROUP_BLOCK_SIZE))
        has_much_work = work >= _MIN_WORK_FOR_LARGE_BLOCKS * block_count * _GROUP_BLOCK_SIZE
        if has_much_work and min(useful, available) > _GROUP_BLOCK_SIZE:
            yield block_count, min(useful, available, 4 * _GROUP_BLOCK_SIZE)


def propose_gpu_kernels(source: BatchedProgram, program: Block, backend: Backend) -> Iterator[Kernel]:
    target, grid = backend.target, Grid(source.sizes, max(0, len(source.sizes) - 1), 1)
    values, batch_axes, tile_count = get_buffer_values(program), get_buffer_batch_axes(source), grid.tile_count
    layouts = tuple(map(_select_coalesced_layout, values, batch_axes))
    varying, loops = (
        find_per_element_values(program, layouts, grid),
        (op for op in program.walk() if op.name == "while"),
    )
    carry_bytes = (sum(y.nbytes for y in loop.results if y in varying or tile_count == 1) for loop in loops)
    base = Schedule(grid, layouts, max_scratch_bytes=_SPARE_SCRATCH_BYTES + tile_count * max(carry_bytes, default=0))
    ops = [
        op for op in get_loop_body_ops(program) or program.walk() if op.operands and op.name not in _PARTIAL_ACCESSES
    ]
    size, work, schedules = get_largest_array_size(ops), max(map(_count_work, ops), default=0), list[Schedule]()
    # The order of a sum over several blocks would differ from that in the other pass of a gradient.
    if is_reproducible := any(FIXED_ORDER in op.attributes for op in program.walk()):
        target = dataclasses.replace(target, max_cluster_size=1, max_grid_size=1)
    if size > MAX_REGISTER_ELEMENTS:
        rows = tuple(Layout.with_contiguous_rows(axes, x.shape) for x, axes in zip(values, batch_axes, strict=True))
        for block_count, block_size in _propose_group_sizes(size, work, tile_count, target):
            is_cluster = 1 < block_count <= target.max_cluster_size
            group = dataclasses.replace(
                base, layouts=rows, threads_per_tile=block_size, blocks_per_tile=block_count, is_cluster=is_cluster
            )
            schedules.append(group)
            if target.has_tensor_cores and any(suits_tensor_cores(op, block_count) for op in ops):
                schedules.append(dataclasses.replace(group, uses_tensor_cores=True))
    max_thread_work = _MAX_THREAD_WORK if tile_count > target.core_count else _MAX_THREAD_WORK // target.warp_size
    if work <= max_thread_work or tile_count > _MIN_TILES_FOR_LARGE_BLOCKS or is_reproducible or not schedules:
        block_size = min(target.warp_size, 1 << (tile_count - 1).bit_length())
        block_size = _LARGE_BLOCK_SIZE if tile_count > _MIN_TILES_FOR_LARGE_BLOCKS else block_size
        schedules.insert(0, dataclasses.replace(base, tiles_per_block=block_size))
    for schedule in schedules:
        max_group_count = max(1, MAX_GPU_THREADS // (schedule.block_size * schedule.blocks_per_tile))
        yield Kernel(source, program, dataclasses.replace(schedule, max_group_count=max_group_count), backend)
