"""The entry point of a CPU kernel, which runs one chunk of tiles."""

import math
import mmap
from collections.abc import Mapping

from stagedflow._compiler.codegen.tile import TileCode
from stagedflow._compiler.cpu import loader
from stagedflow._compiler.schedule.schedule import Grid

# In bytes: results so large that glibc maps them anew for each call, and one that is worth a system call.
_MIN_HUGE_PAGE_BYTES, _MIN_ADVISED_BYTES = 32 << 20, 16 << 10
_MADV_HUGEPAGE = 14


def format_pointer_loads(buffer_count: int) -> str:
    """Return LLVM IR that loads `%p0`, `%p1` and so on from the array `%buffers`."""
    format_load = lambda i: f"%slot{i} = getelementptr ptr, ptr %buffers, i64 {i}\n%p{i} = load ptr, ptr %slot{i}\n"
    return "".join(map(format_load, range(buffer_count)))


def _format_huge_page_requests(sizes: Mapping[int, int]) -> str:
    """Faulting new memory in by small pages takes longer than filling it. Linux merges adjacent requests."""
    advised = {i: size + mmap.PAGESIZE for i, size in sizes.items() if size >= _MIN_ADVISED_BYTES}
    requests = (
        f"""
      %page{i} = call ptr @llvm.ptrmask.p0.i64(ptr %p{i}, i64 -{mmap.PAGESIZE})
      %ignored{i} = call i32 @madvise(ptr %page{i}, i64 {size}, i32 {_MADV_HUGEPAGE})"""
        for i, size in advised.items()
    )
    return "".join(requests) if sum(advised.values()) >= _MIN_HUGE_PAGE_BYTES else ""


def format_fork_join_entry(code: TileCode, operand_count: int, result_bytes: Mapping[int, int]) -> str:
    """Return LLVM IR for `loader.ENTRY`, where the first chunk runs the only tile and each other chunk is a helper.

    The slots are one more operand, and one more result that aliases it. The scratch memory is the last result.
    """
    buffer_count = len(code.function.pointers) + 1
    pointers = "".join(f"ptr %p{i}, " for i in range(buffer_count - 2) if i != operand_count)
    slots, scratch = f"ptr %p{buffer_count - 2}", f"ptr %p{buffer_count - 1}"
    return f"""
    declare i32 @madvise(ptr, i64, i32)
    define void @{loader.ENTRY}(ptr %buffers, ptr %scratch, i64 %chunk) nounwind {{
    entry:
      {format_pointer_loads(buffer_count)}
      %is_main = icmp eq i64 %chunk, 0
      br i1 %is_main, label %main, label %helper
    main:
      {_format_huge_page_requests({i + 1: size for i, size in result_bytes.items()})}
      call void @tile({pointers}{scratch}, {slots}, i64 0, i64 0)
      call void @release_helpers({slots})
      ret void
    helper:
      call void @run_helper({slots}, i64 %chunk)
      ret void
    }}"""


def format_entry(
    code: TileCode, grid: Grid, tiles_per_chunk: int, worker_count: int, result_bytes: Mapping[int, int]
) -> str:
    """Return LLVM IR for `loader.ENTRY`. `result_bytes` has the size of each buffer that may ask for huge pages.

    The last tile of a row starts early if it must, and repeats some batch elements on the thread that ran them first.
    Consecutive chunks, which run at the same time, are far apart in the batch, so that they share no cache lines.
    """
    tiles_per_row, last_column = grid.row_length // grid.width, grid.row_length - grid.width
    buffer_count, chunk_count = len(code.function.pointers) - 1, math.ceil(grid.whole_tile_count / tiles_per_chunk)
    pointers = "".join(f"ptr %p{i}, " for i in range(buffer_count))
    save, restore = (
        f"call void @{name}({pointers}ptr %backup, i64 %row, i64 {last_column})" if code.backup_bytes else ""
        for name in ("save", "restore")
    )
    return f"""
    declare i32 @madvise(ptr, i64, i32)
    define void @{loader.ENTRY}(ptr %buffers, ptr %scratch, i64 %chunk) nounwind {{
    entry:
      {format_pointer_loads(buffer_count)}
      %backup = getelementptr i8, ptr %scratch, i64 {code.scratch_bytes}
      %stripe = urem i64 %chunk, {worker_count}
      %index_in_stripe = udiv i64 %chunk, {worker_count}
      %short_stripes = mul i64 %stripe, {chunk_count // worker_count}
      %long_stripes = call i64 @llvm.umin.i64(i64 %stripe, i64 {chunk_count % worker_count})
      %stripe_start = add i64 %short_stripes, %long_stripes
      %permuted_chunk = add i64 %stripe_start, %index_in_stripe
      %start = mul i64 %permuted_chunk, {tiles_per_chunk}
      %unclamped_end = add i64 %start, {tiles_per_chunk}
      %end = call i64 @llvm.umin.i64(i64 %unclamped_end, i64 {grid.whole_tile_count})
      %is_first_chunk = icmp eq i64 %chunk, 0
      br i1 %is_first_chunk, label %advise, label %loop
    advise:
      {_format_huge_page_requests(result_bytes)}
      br label %loop
    loop:
      %tile = phi i64 [%start, %entry], [%start, %advise], [%next, %latch]
      %row = udiv i64 %tile, {tiles_per_row}
      %tile_in_row = urem i64 %tile, {tiles_per_row}
      %aligned_column = mul i64 %tile_in_row, {grid.width}
      %is_last_in_row = icmp eq i64 %tile_in_row, {tiles_per_row - 1}
      br i1 %is_last_in_row, label %save, label %run
    save:
      {save}
      br label %run
    restore:
      {restore}
      br label %run
    run:
      %column = phi i64 [%aligned_column, %loop], [%aligned_column, %save], [{last_column}, %restore]
      call void @tile({pointers}ptr %scratch, i64 %row, i64 %column)
      %is_before_last_column = icmp ult i64 %column, {last_column}
      %has_remainder = and i1 %is_last_in_row, %is_before_last_column
      br i1 %has_remainder, label %restore, label %latch
    latch:
      %next = add i64 %tile, 1
      %has_more = icmp ult i64 %next, %end
      br i1 %has_more, label %loop, label %exit
    exit:
      ret void
    }}"""
