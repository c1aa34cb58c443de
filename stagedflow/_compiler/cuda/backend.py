"""The CUDA back end: each tile has a thread or a thread group, which loops if there are more tiles."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray

from stagedflow._compat.lowering import Gpu
from stagedflow._compiler import dump
from stagedflow._compiler.cuda import ptx, self_check, trials
from stagedflow._compiler.cuda.runtime import create_thread_program
from stagedflow._compiler.kernel import Backend, Kernel
from stagedflow._compiler.llvm.assembly import dump_with_source_lines
from stagedflow._compiler.schedule.schedule import Schedule
from stagedflow._compiler.target import TargetDescription
from stagedflow._cost.cuda import CudaCostModel
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.lists import filter_list, merge_lists

_UNKNOWN_GPU = Gpu(core_count=32, compute_capability=75, shared_memory_bytes=48 << 10, is_present=False)
_PORTABLE_CLUSTER_SIZE = 8
# The driver takes 1 KB for each block, and two blocks may share a multiprocessor.
_RESERVED_SHARED_BYTES = 1 << 10
# It has one multiprocessor, and describes what all supported GPUs have in common.
MINIMAL_TARGET = TargetDescription(
    vector_bytes=4,
    register_count=255,
    core_count=1,
    has_subnormals=True,
    warp_size=32,
    # This many threads run on a multiprocessor without slowing each other.
    threads_per_core=512,
    registers_per_core=1 << 16,
    # The scratch memory takes one parameter.
    max_buffer_count=ptx.MAX_PARAMETERS - 1,
)


def describe_target(gpu: Gpu, allows_cooperative_launch: bool) -> TargetDescription:
    # Arrays divide more evenly among a multiple of the largest power of two that leaves few multiprocessors idle.
    unit = max(1, (1 << gpu.core_count.bit_length()) // 8)
    return dataclasses.replace(
        MINIMAL_TARGET,
        core_count=gpu.core_count,
        shared_memory_bytes=gpu.shared_memory_bytes - _RESERVED_SHARED_BYTES,
        compute_capability=gpu.compute_capability,
        max_cluster_size=_PORTABLE_CLUSTER_SIZE if gpu.compute_capability >= 90 else 1,
        max_grid_size=gpu.core_count // unit * unit if allows_cooperative_launch else 1,
    )


class CudaBackend(Backend):
    cost_model = CudaCostModel()
    min_speedup = 1.5

    def __init__(self, gpu: Gpu | None = None, is_sharded: bool = False) -> None:
        """A cooperative launch needs the whole of a known device, of which a collective operation may hold a part."""
        self._gpu = gpu or _UNKNOWN_GPU
        self.target = describe_target(self._gpu, allows_cooperative_launch=gpu is not None and not is_sharded)
        self._allows_trials = self._gpu.is_present and not is_sharded

    def select_on_device(self, kernels: Sequence[Kernel], baseline: BatchedProgram) -> Kernel | None:
        return trials.select_kernel(kernels, baseline) if self._allows_trials else None

    def find_unavailable_reason(self, schedule: Schedule | None = None) -> str | None:
        reason = self_check.find_failure(type(self))
        if reason or schedule is None or schedule.blocks_per_tile == 1 or not self._gpu.is_present:
            return reason
        return self_check.find_failure(type(self), self._gpu, schedule.blocks_per_tile, schedule.is_cluster)

    def launch(self, kernel: Kernel, operands: Sequence[jax.Array], results: Sequence[ShapedArray]) -> list[jax.Array]:
        """XLA owns the scratch memory too: it is one more result. An empty array has no address, and is not passed."""
        outputs = [*results, ShapedArray((kernel.group_count * kernel.code.global_scratch_bytes,), np.dtype("u1"))]
        is_read, is_written = [x.size > 0 for x in operands], [y.size > 0 for y in outputs]
        empty_outputs = [lax.full(y.shape, 0, y.dtype) for y in filter_list(outputs, is_written, False)]
        if not any(is_written):
            return empty_outputs[:-1]
        program = create_thread_program(kernel, [*is_read, *is_written])
        dump.write_stage("kernel.ll", lambda: program.text)
        dump_with_source_lines(kernel.code.module, lambda: ptx.create_target_machine(program.compute_capability), "ptx")
        written = ptx.launch(program, filter_list(operands, is_read), filter_list(outputs, is_written))
        return merge_lists(is_written, written, empty_outputs)[:-1]
