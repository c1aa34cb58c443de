"""A program with its schedule and back end, and the primitive that carries it to lowering."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Aval, Jaxpr
from stagedflow._compat.properties import cached_property
from stagedflow._compiler import dump
from stagedflow._compiler.codegen.operations import RULES
from stagedflow._compiler.codegen.tile import TileCode, emit_tile
from stagedflow._compiler.errors import UnsupportedError
from stagedflow._compiler.frontend import runtime_errors, type_legalization
from stagedflow._compiler.frontend.lowering import lower_to_tensor_ir
from stagedflow._compiler.loops.liveness import count_max_live_registers
from stagedflow._compiler.loops.printer import format_module
from stagedflow._compiler.loops.statistics import Statistics, collect_statistics
from stagedflow._compiler.loops.verifier import verify_module
from stagedflow._compiler.schedule.schedule import Schedule
from stagedflow._compiler.target import TargetDescription
from stagedflow._compiler.tensor.ir import Block, Value
from stagedflow._compiler.tensor.pipeline import canonicalize_program
from stagedflow._cost.model import CostModel
from stagedflow._ir.batched_program import BatchAxes, BatchedProgram, locate_axes


class Backend(abc.ABC):
    """All that differs between processors: a target description, a cost model and a runtime."""

    target: TargetDescription
    cost_model: CostModel
    # A kernel is selected if it is estimated to be this many times as fast as XLA's loop.
    min_speedup: float

    @abc.abstractmethod
    def find_unavailable_reason(self, schedule: Schedule | None = None) -> str | None:
        """Return why this process cannot run kernels, or those with the threads of `schedule`, if it cannot."""

    def select_on_device(self, kernels: Sequence[Kernel], baseline: BatchedProgram) -> Kernel | None:
        """Return the fastest of `kernels` in a trial, or None if none is run. Raises `NoKernelError` if XLA wins."""
        return None

    @abc.abstractmethod
    def launch(self, kernel: Kernel, operands: Sequence[jax.Array], results: Sequence[ShapedArray]) -> list[jax.Array]:
        """Compile `kernel` and call it, on arrays that have the layouts of its schedule."""


def create_program(jaxpr: Jaxpr, is_reproducible: bool = False, is_for_gpu: bool = False) -> Block:
    """Return `jaxpr` in the tensor IR. Its arguments and results are the components of the jaxpr's."""
    jaxpr = jaxprs.lower_types(type_legalization.legalize_signature(jaxpr))
    dump.write_stage("input.jaxpr", partial(jaxpr.pretty_print, source_info=True))
    program = canonicalize_program(lower_to_tensor_ir(jaxpr, is_for_gpu), is_reproducible, is_for_gpu)
    if (unsupported := next((op.name for op in program.walk() if op.name not in RULES), None)) is not None:
        raise UnsupportedError(f"it has a {unsupported}")
    return program


def get_buffer_values(program: Block) -> list[Value]:
    return [*program.args, *program.results]


def get_buffer_batch_axes(source: BatchedProgram) -> list[BatchAxes]:
    return type_legalization.repeat_for_components(source.jaxpr, (*source.operands, *source.results))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    source: BatchedProgram
    program: Block
    schedule: Schedule
    backend: Backend

    @cached_property
    def code(self) -> TileCode:
        """Raises `UnsupportedError` if the schedule cannot run the program."""
        code = emit_tile(self.program, self.schedule, self.backend.target)
        dump.write_stage("candidate.loops", lambda: f"# {self.schedule}\n{format_module(code.module)}")
        if dump.should_verify():
            verify_module(code.module)
        return code

    @cached_property
    def statistics(self) -> Statistics:
        return collect_statistics(self.code.function, self.backend.target.vector_bytes)

    @cached_property
    def live_register_count(self) -> int:
        return count_max_live_registers(self.code.function)

    @property
    def group_count(self) -> int:
        """The blocks or clusters of a GPU launch. It is 0 if one would exceed the bound on scratch memory."""
        schedule = self.schedule
        affordable_count = schedule.max_scratch_bytes // max(1, self.code.global_scratch_bytes)
        return min(
            math.ceil(schedule.grid.tile_count / schedule.tiles_per_block), schedule.max_group_count, affordable_count
        )

    @property
    def summary(self) -> str:
        """The schedule, for `explain`."""
        if self.code.thread_count > 1:
            return f"with {self.code.thread_count} threads in each step"
        if not self.backend.target.has_thread_blocks:
            return f"in tiles of {self.schedule.grid.width} SIMD lanes"
        schedule, group = self.schedule, "a GPU thread"
        if schedule.threads_per_tile > 1:
            blocks = f"{'a cluster of ' * schedule.is_cluster}{schedule.blocks_per_tile} blocks of "
            group = f"{blocks * (schedule.blocks_per_tile > 1)}{schedule.threads_per_tile} GPU threads"
        group += " and tensor cores" * schedule.uses_tensor_cores
        return f"with {group}{' for each batch element' * bool(self.source.sizes)}"

    @cached_property
    def permutations(self) -> list[list[int]]:
        """For each operand and result, the axes of XLA's array in the order that the kernel has them."""
        buffers = zip(
            get_buffer_values(self.program), get_buffer_batch_axes(self.source), self.schedule.layouts, strict=True
        )
        return [cast(list[int], layout.arrange(*locate_axes(axes, len(x.shape)))) for x, axes, layout in buffers]

    def bind(self, operands: Sequence[jax.Array], out_avals: Sequence[Aval]) -> list[jax.Array]:
        """The kernel is compiled when the equation is lowered."""
        return kernel_p.bind(*operands, kernel=self, out_avals=tuple(out_avals))


def _lower_kernel(*operands: jax.Array, kernel: Kernel, out_avals: Sequence[Aval]) -> list[jax.Array]:
    program, schedule, arity = kernel.program, kernel.schedule, len(kernel.program.args)
    dump.write_stage("selected.loops", lambda: f"# {schedule}\n{format_module(kernel.code.module)}")
    inputs = list(map(lax.transpose, type_legalization.split_components(*operands), kernel.permutations))
    result_layouts = zip(program.results, schedule.layouts[arity:], strict=True)
    types = [ShapedArray(layout.get_shape(schedule.grid, y.shape), y.dtype) for y, layout in result_layouts]
    outputs = zip(kernel.backend.launch(kernel, inputs, types), kernel.permutations[arity:], strict=True)
    results = [lax.transpose(y, np.argsort(permutation).tolist()) for y, permutation in outputs]
    if errors := runtime_errors.find_error_callbacks(kernel.source.jaxpr):
        results = runtime_errors.check_statuses(errors, results[-1], results[:-1])
    return type_legalization.join_components(out_avals, results)


kernel_p = Primitive("kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(lambda *operands, kernel, out_avals: out_avals)
mlir.register_lowering(kernel_p, mlir.lower_fun(_lower_kernel))
