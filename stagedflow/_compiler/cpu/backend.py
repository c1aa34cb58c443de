"""The CPU back end: tiles of batch elements in SIMD lanes, divided in chunks among the cores."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray

from stagedflow._compat.runtime import cpu_flushes_subnormals
from stagedflow._compiler import dump
from stagedflow._compiler.codegen.tile import TileCode
from stagedflow._compiler.cpu import custom_call, fork_join, jit, loader
from stagedflow._compiler.cpu.entry import format_entry, format_fork_join_entry
from stagedflow._compiler.kernel import Backend, Kernel
from stagedflow._compiler.llvm.assembly import dump_with_source_lines
from stagedflow._compiler.llvm.emission import emit_module
from stagedflow._compiler.schedule.cost import count_workers, estimate_tile_seconds
from stagedflow._compiler.schedule.schedule import Schedule
from stagedflow._compiler.target import TargetDescription
from stagedflow._cost import host
from stagedflow._cost.cpu import CpuCostModel
from stagedflow._cost.xla_flops import count_xla_flops
from stagedflow._ir import traits, walk

# The least work that is worth claiming at a time, and that is worth a thread switch to dispatch asynchronously.
_MIN_CHUNK_SECONDS, _MIN_ASYNCHRONOUS_SECONDS = 4e-6, 1e-3
# Workers that are added at run time get scratch memory up to this total.
_MAX_SPARE_SCRATCH_BYTES = 8 << 20
# The minimum number of chunks for each worker. With dynamic trip counts, the first chunk may run before any is added.
_STATIC_CHUNKS_PER_WORKER, _DYNAMIC_CHUNKS_PER_WORKER = 4, 16


def _has_dynamic_trip_count(kernel: Kernel) -> bool:
    return not all(traits.get_traits(eqn).total for eqn in walk.walk(kernel.source.jaxpr))


def _is_asynchronous(kernel: Kernel) -> bool:
    """A kernel of unknown duration is dispatched as XLA's loop would be, so that it is never slower to call."""
    if estimate_tile_seconds(kernel) * kernel.schedule.grid.tile_count >= _MIN_ASYNCHRONOUS_SECONDS:
        return True
    flops = count_xla_flops(kernel.source.jaxpr, is_batched=bool(kernel.source.sizes)) * kernel.source.batch_size
    return _has_dynamic_trip_count(kernel) and flops >= custom_call.MIN_ASYNCHRONOUS_FLOPS


class CpuBackend(Backend):
    cost_model = CpuCostModel()
    min_speedup = 1.3

    def __init__(self, processor: host.Processor | None = None) -> None:
        machine = host.get_host()
        self.processor = processor or machine.processor
        self.target = TargetDescription(
            self.processor.vector_bytes,
            self.processor.vector_register_count,
            machine.core_count,
            has_subnormals=not cpu_flushes_subnormals(),
            cache_bytes=(machine.l1_bytes, machine.l2_bytes, machine.l3_bytes),
            indexed_opcodes=self.processor.indexed_opcodes,
        )

    def find_unavailable_reason(self, schedule: Schedule | None = None) -> str | None:
        return loader.UNAVAILABLE_REASON

    def compile(self, kernel: Kernel, result_bytes: Sequence[int] = ()) -> loader.Kernel:
        """With a dynamic trip count the estimated time is a guess, so the kernel may add workers at run time."""
        code, grid, tile_seconds = kernel.code, kernel.schedule.grid, estimate_tile_seconds(kernel)
        tile_count, scratch_bytes = grid.whole_tile_count, code.global_scratch_bytes
        worker_count = max_worker_count = count_workers(tile_seconds, grid, self.target.core_count)
        if _has_dynamic_trip_count(kernel):
            affordable_count = _MAX_SPARE_SCRATCH_BYTES // max(1, scratch_bytes)
            max_worker_count = max(worker_count, min(self.target.core_count, tile_count, affordable_count))
        tiles_per_chunk = tile_count
        if max_worker_count > 1:
            chunks_per_worker = (
                _DYNAMIC_CHUNKS_PER_WORKER if max_worker_count > worker_count else _STATIC_CHUNKS_PER_WORKER
            )
            balanced_count = max(1, tile_count // (chunks_per_worker * max_worker_count))
            tiles_per_chunk = min(math.ceil(_MIN_CHUNK_SECONDS / max(tile_seconds, 1e-9)), balanced_count)
        entry = format_entry(
            code, grid, tiles_per_chunk, max_worker_count, self._get_advised_sizes(kernel, result_bytes)
        )
        return loader.Kernel(
            self._compile_object(code, entry),
            math.ceil(tile_count / tiles_per_chunk),
            worker_count,
            scratch_bytes,
            self.processor.features,
            max_worker_count - worker_count,
            _is_asynchronous(kernel),
        )

    def _get_advised_sizes(self, kernel: Kernel, result_bytes: Sequence[int]) -> dict[int, int]:
        return dict(enumerate(result_bytes, len(kernel.program.args))) if "linux" in self.processor.triple else {}

    def _compile_object(self, code: TileCode, entry: str) -> bytes:
        text = emit_module(code.module) + entry
        dump.write_stage("kernel.ll", lambda: text)
        dump_with_source_lines(code.module, partial(jit.create_target_machine, self.processor), "s")
        return jit.compile_object(text, self.processor)

    def launch(self, kernel: Kernel, operands: Sequence[jax.Array], results: Sequence[ShapedArray]) -> list[jax.Array]:
        code, result_bytes = kernel.code, [y.size * y.dtype.itemsize for y in results]
        aliases = [(alias.operand, alias.result) for alias in kernel.schedule.aliases]
        if (thread_count := code.thread_count) == 1:
            return custom_call.bind_call(self.compile(kernel, result_bytes), operands, results, aliases)
        entry = format_fork_join_entry(code, len(operands), self._get_advised_sizes(kernel, result_bytes))
        object_code = self._compile_object(code, entry + fork_join.format_runtime(thread_count, self.processor))
        compiled = loader.Kernel(
            object_code, thread_count, thread_count, 0, self.processor.features, 0, _is_asynchronous(kernel)
        )
        slots = lax.full((thread_count * fork_join.SLOT_BYTES // 4,), 0, np.uint32)
        extra_results = [ShapedArray(slots.shape, slots.dtype), ShapedArray((code.scratch_bytes,), np.dtype("u1"))]
        aliases.append((len(operands), len(results)))
        return custom_call.bind_call(compiled, [*operands, slots], [*results, *extra_results], aliases)[:-2]
