"""Runs the GPU form of a kernel on the CPU, one thread group at a time, with the same code and layouts."""

import contextlib
import dataclasses
import importlib.util
import re
import subprocess
from pathlib import Path
from unittest import mock

from stagedflow._compat.lowering import Gpu
from stagedflow._compiler.cpu import custom_call, jit, loader
from stagedflow._compiler.cpu.entry import format_pointer_loads
from stagedflow._compiler.cuda import ptx
from stagedflow._compiler.cuda.backend import CudaBackend
from stagedflow._compiler.kernel import Kernel, create_program
from stagedflow._compiler.llvm.instructions import MATMUL_RESULT_TYPE
from stagedflow._compiler.schedule.schedule import Schedule
from stagedflow._compiler.tensor.operations import FIXED_ORDER
from stagedflow._cost.host import get_host

# In the order of the number of blocks in a thread group.
FORMS = ("threads", "blocks", "clusters", "grid")
H100 = Gpu(core_count=132, compute_capability=90, shared_memory_bytes=232448, is_present=False)
_settings = {"warp_size": 32, "is_reversed": False}
_STACK_BYTES = 1 << 16
_NVIDIA = importlib.util.find_spec("nvidia")
_DIRECTORIES = _NVIDIA.submodule_search_locations if _NVIDIA else []
PTXAS = next((path for directory in _DIRECTORIES for path in Path(directory).glob("*/bin/ptxas")), None)


def count_spilled_bytes(code, architecture="sm_90"):
    """Assemble PTX, and return the bytes of its spill stores."""
    command = [PTXAS, "--verbose", f"--gpu-name={architecture}", "--output-file=/dev/null", "-"]
    result = subprocess.run(command, input=code, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", result.stderr)))


def _format_context_pointer(index):
    return f"getelementptr [8192 x i8], ptr @contexts, i32 {index}"


def _format_barrier(name, parameters, scope_size):
    """The running thread resumes the next in its scope, which is at the same barrier or at the one before."""
    return f"""
    define internal void @{name}({parameters}) noinline {{
      %position = load i32, ptr @running
      %offset = urem i32 %position, {scope_size}
      %first = sub i32 %position, %offset
      %after = add i32 %offset, 1
      %next_offset = urem i32 %after, {scope_size}
      %next = add i32 %first, %next_offset
      store i32 %next, ptr @running
      %from = {_format_context_pointer("%position")}
      %to = {_format_context_pointer("%next")}
      call i32 @swapcontext(ptr %from, ptr %to)
      ret void
    }}"""


def _format_matmul():
    """The lanes exchange their fragments, whose layout is in the PTX manual under `mma.m16n8k8`."""
    lines = ["%position = load i32, ptr @running", "%thread = call i32 @get_thread(i32 %position)"]
    lines += ["%quad = and i32 %thread, 28", "%member = and i32 %thread, 3", "%pair = mul i32 %member, 8"]
    lines += [f"%x{i}.0 = and i32 %x{i}, -8192" for i in range(6)]
    for k in range(8):
        lines += [f"%a{k} = add i32 %quad, {k % 4}", *(f"%b{k}.{j} = add i32 %pair, {4 * j + k % 4}" for j in (0, 1))]
        sources = {f"a{k}.{i}": (i + 2 * (k // 4), f"%a{k}") for i in (0, 1)}
        for name, (register, lane) in (sources | {f"b{k}.{j}": (4 + k // 4, f"%b{k}.{j}") for j in (0, 1)}).items():
            lines.append(f"%{name}.bits = call i32 @warp_shuffle(i32 %x{register}.0, i32 {lane})")
            lines.append(f"%{name}.float = bitcast i32 %{name}.bits to float")
        for i in range(4):
            lines.append(f"%term{i}.{k} = fmul float %a{k}.{i // 2}.float, %b{k}.{i % 2}.float")
            lines.append(f"%total{i}.{k + 1} = fadd float %total{i}.{k}, %term{i}.{k}")
    for i in range(4):
        lines.append(
            f"%y{i} = insertvalue {MATMUL_RESULT_TYPE} {f'%y{i - 1}' if i else 'poison'}, float %total{i}.8, {i}"
        )
    parameters = ", ".join([*(f"i32 %x{i}" for i in range(6)), *(f"float %total{i}.0" for i in range(4))])
    head = f"define internal {MATMUL_RESULT_TYPE} @warp_matmul({parameters}) noinline {{"
    return "\n".join(["", head, *lines, f"ret {MATMUL_RESULT_TYPE} %y3", "}"])


def compile_group_function(program, buffer_count):
    """Return an object file whose entry runs one thread group. Each thread runs on its own stack up to a barrier.

    One thread, warp and block thus run as far ahead of the others as they may, which exposes a missing barrier. Shared
    memory starts out as NaNs. The field offsets are those of glibc's `ucontext_t`.
    """
    thread_count, warp_size = program.block_size * program.group_size, min(program.block_size, _settings["warp_size"])
    shared_type = f"[{program.shared_memory_bytes} x i8]"
    entry = f"""
    declare i32 @getcontext(ptr)
    declare void @makecontext(ptr, ptr, i32, ...)
    declare i32 @swapcontext(ptr, ptr)
    @contexts = internal global [{thread_count + 1} x [8192 x i8]] zeroinitializer, align 64
    @stacks = internal global [{thread_count} x [{_STACK_BYTES} x i8]] zeroinitializer, align 64
    @shared = internal global [{program.group_size} x {shared_type}] zeroinitializer, align 64
    @exchanged = internal global [{thread_count} x i32] zeroinitializer
    @running = internal global i32 0
    @group = internal global i32 0
    @buffers = internal global ptr null
    {_format_barrier("warp_barrier", "", warp_size)}
    {_format_barrier("block_barrier", "", program.block_size)}
    {_format_barrier("group_barrier", "ptr %counter", thread_count)}
    {_format_matmul() if "@warp_matmul" in program.text else ""}
    define internal void @prefetch_global(ptr %address) {{ ret void }}
    define internal i32 @get_thread(i32 %position) {{
      %thread = {f"sub i32 {thread_count - 1}," if _settings["is_reversed"] else "add i32 0,"} %position
      ret i32 %thread
    }}
    define internal i32 @warp_shuffle(i32 %x, i32 %lane) noinline {{
      %position = load i32, ptr @running
      %thread = call i32 @get_thread(i32 %position)
      %own = getelementptr i32, ptr @exchanged, i32 %thread
      store i32 %x, ptr %own
      call void @warp_barrier()
      %first = and i32 %thread, {-warp_size}
      %source = add i32 %first, %lane
      %other = getelementptr i32, ptr @exchanged, i32 %source
      %y = load i32, ptr %other
      call void @warp_barrier()
      ret i32 %y
    }}
    define internal void @start() {{
      %position = load i32, ptr @running
      %index = call i32 @get_thread(i32 %position)
      %thread = urem i32 %index, {program.block_size}
      %rank = udiv i32 %index, {program.block_size}
      %group = load i32, ptr @group
      %first_block = mul i32 %group, {program.group_size}
      %block = add i32 %first_block, %rank
      %shared = getelementptr {shared_type}, ptr @shared, i32 %rank
      %buffers = load ptr, ptr @buffers
      {format_pointer_loads(buffer_count)}
      call void @thread({"".join(f"ptr %p{i}, " for i in range(buffer_count))}ptr %shared, i32 %block, i32 %thread)
      %next = add i32 %position, 1
      store i32 %next, ptr @running
      ret void
    }}
    define void @{loader.ENTRY}(ptr %buffers, ptr %unused, i64 %chunk) nounwind {{
    entry:
      %group = trunc i64 %chunk to i32
      store i32 %group, ptr @group
      call void @llvm.memset.p0.i64(ptr @shared, i8 -1, i64 {program.group_size * program.shared_memory_bytes}, i1 0)
      store i32 0, ptr @running
      store ptr %buffers, ptr @buffers
      br label %prepare
    prepare:
      %thread = phi i32 [0, %entry], [%next, %prepare]
      %next = add i32 %thread, 1
      %context = {_format_context_pointer("%thread")}
      %next_context = {_format_context_pointer("%next")}
      %stack = getelementptr [{_STACK_BYTES} x i8], ptr @stacks, i32 %thread
      call i32 @getcontext(ptr %context)
      %uc_link = getelementptr i8, ptr %context, i32 8
      %ss_sp = getelementptr i8, ptr %context, i32 16
      %ss_size = getelementptr i8, ptr %context, i32 32
      store ptr %next_context, ptr %uc_link
      store ptr %stack, ptr %ss_sp
      store i64 {_STACK_BYTES}, ptr %ss_size
      call void (ptr, ptr, i32, ...) @makecontext(ptr %context, ptr @start, i32 0)
      %more = icmp ne i32 %next, {thread_count}
      br i1 %more, label %prepare, label %run
    run:
      call i32 @swapcontext(ptr %next_context, ptr @contexts)
      ret void
    }}"""
    return jit.compile_object(program.text + entry, get_host().processor)


def launch(program, operands, results):
    """Replaces `ptx.launch`. The PTX is generated too, and assembled if `ptxas` is installed."""
    _, code = ptx.compile_ptx(program, len(operands), len(results))
    assert ".extern .func" not in code, "the PTX calls an external function"
    assert not re.search(r"\b(add|sub|mul)\.f(32|64)", code), "an instruction without a rounding mode may be fused"
    if PTXAS:
        count_spilled_bytes(code, f"sm_{program.compute_capability}")
    machine_code = compile_group_function(program, len(operands) + len(results))
    kernel = loader.Kernel(machine_code, program.block_count // program.group_size, 1, 0, get_host().processor.features)
    return custom_call.bind_call(kernel, operands, results)


@contextlib.contextmanager
def emulate(warp_size=32, is_reversed=False):
    """Run kernels on the CPU. Small warps suit small arrays. If `is_reversed`, the last thread runs first."""
    with (
        mock.patch.dict(_settings, warp_size=warp_size, is_reversed=is_reversed),
        mock.patch.object(ptx, "launch", launch),
    ):
        yield


def convert_kernel(kernel, form="threads"):
    """Return a CPU kernel in one of `FORMS`. There are few thread groups, so each must loop over several tiles."""
    grid, backend = dataclasses.replace(kernel.schedule.grid, width=1), CudaBackend(H100)
    backend.target = dataclasses.replace(backend.target, warp_size=_settings["warp_size"])
    schedule = Schedule(
        grid, kernel.schedule.layouts, max_group_count=1 if form == "grid" else 3, max_scratch_bytes=1 << 30
    )
    if form == "threads":
        schedule = dataclasses.replace(schedule, tiles_per_block=min(4, 1 << (grid.tile_count - 1).bit_length()))
    else:
        sizes = {"threads_per_tile": 2 * _settings["warp_size"], "blocks_per_tile": FORMS.index(form)}
        schedule = dataclasses.replace(schedule, **sizes, is_cluster=form == "clusters")
    is_reproducible = any(FIXED_ORDER in op.attributes for op in kernel.program.walk())
    program = create_program(kernel.source.jaxpr, is_reproducible, is_for_gpu=True)
    return Kernel(kernel.source, program, schedule, backend)
