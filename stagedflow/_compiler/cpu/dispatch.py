"""The native code that XLA calls to run any kernel. It distributes the kernel's chunks over XLA's threads.

A job is a copy of the first four fields of the kernel's `KernelState`, then {chunks claimed, chunks done,
reference count, workers started, buffer count}, then the buffers.

A task on XLA's thread pool may start after the call has returned. So the calling thread also runs chunks and waits only
for chunks that a running thread has claimed, and the job is reference-counted.
"""

import ctypes
import time

from stagedflow._compiler.xla_ffi import INSTANTIATE_STAGE, VERSION, get_offset

_FUNCTION, _CHUNKS, _MIN_WORKERS, _SCRATCH_BYTES = range(0, 32, 8)
_CLAIMED_CHUNKS, _DONE_CHUNKS, _REFERENCE_COUNT, _STARTED_WORKERS, _BUFFER_COUNT, _BUFFERS = range(32, 80, 8)
# The serial run time that amortizes waking one thread.
_NANOSECONDS_PER_WORKER = 30_000
# Windows has neither this clock nor kernels.
_CLOCK_ID = getattr(time, "CLOCK_MONOTONIC", 0)


class KernelState(ctypes.Structure):
    """The FFI state of a loaded kernel."""

    _fields_ = (
        ("function", ctypes.c_uint64),
        ("chunks", ctypes.c_uint64),
        ("min_workers", ctypes.c_uint64),
        ("scratch_bytes", ctypes.c_uint64),
        ("max_workers", ctypes.c_uint64),
        # The worker count that the previous call needed, with which the next one starts.
        ("initial_workers", ctypes.c_uint64),
        # The number of trailing operands that the kernel does not receive.
        ("ignored_operands", ctypes.c_uint64),
        ("is_released", ctypes.c_uint64),
    )


def _emit_field_address(name: str, base: str, offset: int) -> str:
    return f"%{name} = getelementptr i8, ptr %{base}, i64 {offset}"


def _emit_load(name: str, base: str, offset: int, llvm_type: str = "ptr") -> str:
    return f"{_emit_field_address(f'{name}.address', base, offset)}\n%{name} = load {llvm_type}, ptr %{name}.address"


def _emit_store(value: str, base: str, offset: int) -> str:
    return f"{_emit_field_address(f'{base}.{offset}', base, offset)}\nstore {value}, ptr %{base}.{offset}"


def _emit_atomic_add(name: str, offset: int, amount: int, ordering: str) -> str:
    address = _emit_field_address(f"{name}.address", "job", offset)
    return f"{address}\n%{name} = atomicrmw add ptr %{name}.address, i64 {amount} {ordering}"


LLVM_IR = f"""
@type_id = global i64 0
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.usub.sat.i64(i64, i64)

define void @release_kernel(ptr %record) {{
  {_emit_field_address("flag", "record", KernelState.is_released.offset)}
  store atomic i64 1, ptr %flag release, align 8
  ret void
}}

define internal void @release_job(ptr %job) {{
  {_emit_atomic_add("references", _REFERENCE_COUNT, -1, "acq_rel")}
  %is_last = icmp eq i64 %references, 1
  br i1 %is_last, label %last, label %end
last:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}}

define internal ptr @claim_scratch(ptr %job) {{
  {_emit_load("bytes", "job", _SCRATCH_BYTES, "i64")}
  {_emit_load("count", "job", _BUFFER_COUNT, "i64")}
  {_emit_field_address("buffers", "job", _BUFFERS)}
  %buffers_end = getelementptr ptr, ptr %buffers, i64 %count
  {_emit_load("all_scratch", "buffers_end", -8)}
  {_emit_atomic_add("worker", _STARTED_WORKERS, 1, "monotonic")}
  %scratch_offset = mul i64 %worker, %bytes
  %scratch = getelementptr i8, ptr %all_scratch, i64 %scratch_offset
  ret ptr %scratch
}}

; Returns false if no chunk was left to claim.
define internal i1 @run_next_chunk(ptr %job, ptr %scratch) {{
  {_emit_load("chunks", "job", _CHUNKS, "i64")}
  {_emit_atomic_add("chunk", _CLAIMED_CHUNKS, 1, "monotonic")}
  %exists = icmp ult i64 %chunk, %chunks
  br i1 %exists, label %run, label %end
run:
  {_emit_load("function", "job", _FUNCTION)}
  {_emit_field_address("buffers", "job", _BUFFERS)}
  call void %function(ptr %buffers, ptr %scratch, i64 %chunk)
  {_emit_atomic_add("done", _DONE_CHUNKS, 1, "release")}
  br label %end
end:
  ret i1 %exists
}}

define internal void @run_chunks(ptr %job) {{
  %scratch = call ptr @claim_scratch(ptr %job)
  br label %run
run:
  %has_run = call i1 @run_next_chunk(ptr %job, ptr %scratch)
  br i1 %has_run, label %run, label %end
end:
  ret void
}}

define internal void @run_task(ptr %job) {{
  call void @run_chunks(ptr %job)
  call void @release_job(ptr %job)
  ret void
}}

define internal void @copy_pointers(ptr %to, ptr %from, i64 %count) {{
entry:
  br label %test
test:
  %i = phi i64 [0, %entry], [%next, %copy]
  %has_more = icmp ult i64 %i, %count
  br i1 %has_more, label %copy, label %end
copy:
  %source = getelementptr ptr, ptr %from, i64 %i
  %buffer = load ptr, ptr %source
  {_emit_load("data", "buffer", get_offset("Buffer.data"))}
  %target = getelementptr ptr, ptr %to, i64 %i
  store ptr %data, ptr %target
  %next = add i64 %i, 1
  br label %test
end:
  ret void
}}

define internal void @schedule_worker(ptr %job, ptr %api, ptr %context) {{
  %request = alloca [5 x i64]
  {_emit_atomic_add("references", _REFERENCE_COUNT, 1, "monotonic")}
  {_emit_store("i64 40", "request", 0)}
  {_emit_store("ptr null", "request", 8)}
  {_emit_store("ptr %context", "request", 16)}
  {_emit_store("ptr @run_task", "request", 24)}
  {_emit_store("ptr %job", "request", 32)}
  {_emit_load("schedule", "api", get_offset("Api.XLA_FFI_ThreadPool_Schedule"))}
  %error = call ptr %schedule(ptr %request)
  %has_no_pool = icmp ne ptr %error, null
  br i1 %has_no_pool, label %no_pool, label %end
no_pool:
  store i64 24, ptr %request
  store ptr %error, ptr %request.16
  {_emit_load("destroy", "api", get_offset("Api.XLA_FFI_Error_Destroy"))}
  call void %destroy(ptr %request)
  call void @release_job(ptr %job)
  br label %end
end:
  ret void
}}

; Raises the worker count from %count to %target. Returns the new count.
define internal i64 @add_workers(ptr %job, ptr %api, ptr %context, i64 %count, i64 %target) {{
entry:
  br label %test
test:
  %current = phi i64 [%count, %entry], [%next, %add]
  %needs_more = icmp ult i64 %current, %target
  br i1 %needs_more, label %add, label %end
add:
  call void @schedule_worker(ptr %job, ptr %api, ptr %context)
  %next = add i64 %current, 1
  br label %test
end:
  ret i64 %current
}}

define internal i64 @get_nanoseconds() {{
  %timespec = alloca [2 x i64]
  %ignored = call i32 @clock_gettime(i32 {_CLOCK_ID}, ptr %timespec)
  {_emit_load("seconds", "timespec", 0, "i64")}
  {_emit_load("fraction", "timespec", 8, "i64")}
  %whole_nanoseconds = mul i64 %seconds, 1000000000
  %total = add i64 %whole_nanoseconds, %fraction
  ret i64 %total
}}

; Like @run_chunks, but after each chunk it extrapolates the serial run time, and adds workers while that is profitable.
define internal void @run_chunks_adaptively(ptr %job, ptr %api, ptr %context, ptr %record, i64 %initial_count) {{
entry:
  {_emit_load("chunks", "job", _CHUNKS, "i64")}
  {_emit_load("min_workers", "job", _MIN_WORKERS, "i64")}
  {_emit_load("max_workers", "record", KernelState.max_workers.offset, "i64")}
  {_emit_field_address("claimed.address", "job", _CLAIMED_CHUNKS)}
  %scratch = call ptr @claim_scratch(ptr %job)
  %start = call i64 @get_nanoseconds()
  br label %run
run:
  %own_chunks = phi i64 [1, %entry], [%next_own_chunks, %measure]
  %count = phi i64 [%initial_count, %entry], [%next_count, %measure]
  %last_needed = phi i64 [%initial_count, %entry], [%needed, %measure]
  %has_run = call i1 @run_next_chunk(ptr %job, ptr %scratch)
  br i1 %has_run, label %measure, label %end
measure:
  %now = call i64 @get_nanoseconds()
  %elapsed = sub i64 %now, %start
  %chunk_time = udiv i64 %elapsed, %own_chunks
  %serial_time = mul i64 %chunk_time, %chunks
  %profitable_count = udiv i64 %serial_time, {_NANOSECONDS_PER_WORKER}
  %capped = call i64 @llvm.umin.i64(i64 %profitable_count, i64 %max_workers)
  %needed = call i64 @llvm.umax.i64(i64 %capped, i64 %min_workers)
  %claimed = load atomic i64, ptr %claimed.address monotonic, align 8
  %unclaimed = call i64 @llvm.usub.sat.i64(i64 %chunks, i64 %claimed)
  %other_workers = sub i64 %count, 1
  %max_useful_count = add i64 %other_workers, %unclaimed
  %target = call i64 @llvm.umin.i64(i64 %needed, i64 %max_useful_count)
  %next_count = call i64 @add_workers(ptr %job, ptr %api, ptr %context, i64 %count, i64 %target)
  %next_own_chunks = add i64 %own_chunks, 1
  br label %run
end:
  {_emit_field_address("initial_workers", "record", KernelState.initial_workers.offset)}
  store atomic i64 %last_needed, ptr %initial_workers monotonic, align 8
  ret void
}}

define ptr @execute(ptr %frame) {{
entry:
  %request = alloca [6 x i64]
  {_emit_load("extension", "frame", get_offset("CallFrame.extension_start"))}
  %is_metadata_query = icmp ne ptr %extension, null
  br i1 %is_metadata_query, label %metadata_query, label %load_state
metadata_query:
  {_emit_load("metadata", "extension", get_offset("Metadata_Extension.metadata"))}
  call void @write_metadata(ptr %metadata)
  ret ptr null
load_state:
  {_emit_load("api", "frame", get_offset("CallFrame.api"))}
  {_emit_load("context", "frame", get_offset("CallFrame.ctx"))}
  {_emit_store("i64 48", "request", 0)}
  {_emit_store("ptr null", "request", 8)}
  {_emit_store("ptr %context", "request", 16)}
  {_emit_store(f"i64 {INSTANTIATE_STAGE}", "request", 24)}
  {_emit_store("ptr @type_id", "request", 32)}
  {_emit_load("get_state", "api", get_offset("Api.XLA_FFI_State_Get"))}
  %error = call ptr %get_state(ptr %request)
  %failed = icmp ne ptr %error, null
  br i1 %failed, label %fail, label %prepare
fail:
  ret ptr %error
prepare:
  {_emit_load("record", "request", 40)}
  {_emit_load("all_arg_count", "frame", get_offset("CallFrame.args", "Args.size"), "i64")}
  {_emit_load("ignored_count", "record", KernelState.ignored_operands.offset, "i64")}
  %arg_count = sub i64 %all_arg_count, %ignored_count
  {_emit_load("args", "frame", get_offset("CallFrame.args", "Args.args"))}
  {_emit_load("result_count", "frame", get_offset("CallFrame.rets", "Rets.size"), "i64")}
  {_emit_load("results", "frame", get_offset("CallFrame.rets", "Rets.rets"))}
  %count = add i64 %arg_count, %result_count
  %words = add i64 %count, {_BUFFERS // 8}
  %job = call ptr @calloc(i64 %words, i64 8)
  %header = load <4 x i64>, ptr %record, align 8
  store <4 x i64> %header, ptr %job, align 8
  {_emit_store("i64 1", "job", _REFERENCE_COUNT)}
  {_emit_store("i64 %count", "job", _BUFFER_COUNT)}
  {_emit_field_address("buffers", "job", _BUFFERS)}
  %result_buffers = getelementptr ptr, ptr %buffers, i64 %arg_count
  call void @copy_pointers(ptr %buffers, ptr %args, i64 %arg_count)
  call void @copy_pointers(ptr %result_buffers, ptr %results, i64 %result_count)
  {_emit_load("min_workers", "job", _MIN_WORKERS, "i64")}
  {_emit_load("max_workers", "record", KernelState.max_workers.offset, "i64")}
  {_emit_load("chunks", "job", _CHUNKS, "i64")}
  {_emit_field_address("done", "job", _DONE_CHUNKS)}
  {_emit_field_address("initial_workers.address", "record", KernelState.initial_workers.offset)}
  %initial_workers = load atomic i64, ptr %initial_workers.address monotonic, align 8
  %workers = call i64 @add_workers(ptr %job, ptr %api, ptr %context, i64 1, i64 %initial_workers)
  %is_adaptive = icmp ult i64 %min_workers, %max_workers
  br i1 %is_adaptive, label %adapt, label %run
adapt:
  call void @run_chunks_adaptively(ptr %job, ptr %api, ptr %context, ptr %record, i64 %workers)
  br label %check
run:
  call void @run_chunks(ptr %job)
  br label %check
check:
  %done_count = load atomic i64, ptr %done acquire, align 8
  %is_finished = icmp eq i64 %done_count, %chunks
  br i1 %is_finished, label %end, label %wait
wait:
  %ignored = call i32 @sched_yield()
  br label %check
end:
  call void @release_job(ptr %job)
  ret ptr null
}}

define void @write_metadata(ptr %metadata) {{
  {_emit_store(f"i32 {VERSION[0]}", "metadata", get_offset("Metadata.api_version", "Api_Version.major_version"))}
  {_emit_store(f"i32 {VERSION[1]}", "metadata", get_offset("Metadata.api_version", "Api_Version.minor_version"))}
  %id = load i64, ptr @type_id
  {_emit_store("i64 %id", "metadata", get_offset("Metadata.state_type_id"))}
  ret void
}}
"""
