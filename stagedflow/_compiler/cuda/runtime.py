"""The LLVM IR around a GPU kernel's tile function: the loop over tiles, the entry point, and the barriers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from stagedflow._compiler.kernel import Kernel
from stagedflow._compiler.llvm.emission import emit_module
from stagedflow._compiler.llvm.instructions import MATMUL_RESULT_TYPE
from stagedflow._ir.lists import filter_list

_INLINE = "alwaysinline convergent nounwind"
_CLUSTER_BARRIER = """
  call void asm sideeffect "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;", "~{memory}"() convergent"""
# The increments of one barrier add up to 2**31, so the counter's top bit flips when the last block arrives.
_GRID_BARRIER = """
  call void @block_barrier()
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %is_leader = icmp eq i32 %thread, 0
  br i1 %is_leader, label %arrive, label %resume
arrive:
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %is_first = icmp eq i32 %block, 0
  %increment = select i1 %is_first, i32 {first_increment}, i32 1
  %old = call i32 asm sideeffect "atom.add.release.gpu.u32 $0, [$1], $2;", "=r,l,r,~{{memory}}"(
    ptr %counter, i32 %increment)
  br label %poll
poll:
  %current = call i32 asm sideeffect "ld.acquire.gpu.u32 $0, [$1];", "=r,l,~{{memory}}"(ptr %counter)
  %changed = xor i32 %old, %current
  %has_flipped = icmp slt i32 %changed, 0
  br i1 %has_flipped, label %resume, label %poll
resume:
  call void @block_barrier()"""


@dataclasses.dataclass(frozen=True)
class ThreadProgram:
    """`text` defines `@thread(buffers..., shared_memory, block, thread)`, which each thread of the launch calls."""

    text: str
    block_count: int
    block_size: int
    # The blocks that meet at a group barrier. They are a cluster, or else the whole grid.
    group_size: int
    is_cluster: bool
    shared_memory_bytes: int
    # Of the oldest GPU that can run the code, such as 75.
    compute_capability: int

    @property
    def is_cooperative(self) -> bool:
        return self.group_size > 1 and not self.is_cluster


def create_thread_program(kernel: Kernel, is_passed: Sequence[bool]) -> ThreadProgram:
    """`@thread` takes only the buffers that are passed. The last is the scratch memory."""
    code, schedule, grid = kernel.code, kernel.schedule, kernel.schedule.grid
    pointers = [f"%p{i}" if passed else "null" for i, passed in enumerate(is_passed)]
    parameters = "".join(f"ptr {name}, " for name in filter_list(pointers, is_passed))
    is_group, tile_stride = schedule.threads_per_tile > 1, kernel.group_count * schedule.tiles_per_block
    args = "ptr %shared, i64 %row, i64 %column" + ", i64 %thread" * (schedule.block_size > 1)
    args += ", i64 %rank" * is_group
    # The next tile reuses the scratch memory.
    barrier = "call void @group_barrier(ptr %scratch)" if schedule.blocks_per_tile > 1 else "call void @block_barrier()"
    text = f"""{emit_module(code.module)}
    define internal void @thread({parameters}ptr %shared, i32 %block32, i32 %thread32) nounwind {{
    entry:
      %block = zext i32 %block32 to i64
      %thread = zext i32 %thread32 to i64
      %group = udiv i64 %block, {schedule.blocks_per_tile}
      %rank = urem i64 %block, {schedule.blocks_per_tile}
      %scratch_offset = mul i64 %group, {code.global_scratch_bytes}
      %scratch = getelementptr i8, ptr {pointers[-1]}, i64 %scratch_offset
      %group_start = mul i64 %group, {schedule.tiles_per_block}
      %start = add i64 %group_start, {0 if is_group else "%thread"}
      br label %header
    header:
      %tile = phi i64 [%start, %entry], [%next, %body]
      %is_in_range = icmp ult i64 %tile, {grid.tile_count}
      br i1 %is_in_range, label %body, label %exit
    body:
      %row = udiv i64 %tile, {grid.row_length}
      %column = urem i64 %tile, {grid.row_length}
      call void @tile({"".join(f"ptr {name}, " for name in pointers[:-1])}ptr %scratch, {args}) alwaysinline
      {barrier * (is_group and tile_stride < grid.tile_count)}
      %next = add i64 %tile, {tile_stride}
      br i1 {int(tile_stride < grid.tile_count)}, label %header, label %exit
    exit:
      ret void
    }}"""
    return ThreadProgram(
        text,
        kernel.group_count * schedule.blocks_per_tile,
        schedule.block_size,
        schedule.blocks_per_tile,
        schedule.is_cluster,
        code.shared_memory_bytes,
        kernel.backend.target.compute_capability,
    )


def format_entry(program: ThreadProgram, name: str, operand_count: int, result_count: int) -> str:
    """XLA passes the operands and then the results. Two operands may be one buffer, but neither is written."""
    qualifiers = ["noalias readonly"] * operand_count + [""] * result_count
    parameters = ", ".join(f"ptr align 16 {qualifier} %p{i}" for i, qualifier in enumerate(qualifiers))
    buffers = "".join(f"ptr %p{i}, " for i in range(len(qualifiers)))
    fragments = ", ".join([*(f"i32 %x{i}" for i in range(6)), *(f"float %total{i}" for i in range(4))])
    grid_barrier = _GRID_BARRIER.format(first_increment=2**31 - (program.group_size - 1))
    return f"""
    @shared_memory = external addrspace(3) global [0 x i8], align 16
    declare void @llvm.nvvm.barrier0()
    define internal void @block_barrier() {_INLINE} {{
      call void @llvm.nvvm.barrier0()
      ret void
    }}
    define internal void @group_barrier(ptr %counter) {_INLINE} {{
      {_CLUSTER_BARRIER if program.is_cluster else grid_barrier}
      ret void
    }}
    define internal i32 @warp_shuffle(i32 %x, i32 %lane) {_INLINE} {{
      %y = call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, i32 %x, i32 %lane, i32 31)
      ret i32 %y
    }}
    define internal {MATMUL_RESULT_TYPE} @warp_matmul({fragments}) {_INLINE} {{
      %y = call {MATMUL_RESULT_TYPE} @llvm.nvvm.mma.m16n8k8.row.col.tf32({fragments})
      ret {MATMUL_RESULT_TYPE} %y
    }}
    define internal void @prefetch_global(ptr %address) alwaysinline nounwind {{
      call void asm sideeffect "prefetch.L2 [$0];", "l"(ptr %address)
      ret void
    }}
    define ptx_kernel void @{name}({parameters}) nounwind {{
      %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x(), !range !{{i32 0, i32 {program.block_count}}}
      %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x(), !range !{{i32 0, i32 {program.block_size}}}
      %shared = addrspacecast ptr addrspace(3) @shared_memory to ptr
      call void @thread({buffers}ptr %shared, i32 %block, i32 %thread) alwaysinline
      ret void
    }}"""
