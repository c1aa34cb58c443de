"""Running a loop as a kernel whose batch elements are tiles along its batch axes."""

import dataclasses

from jax import Array

from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compiler.errors import NoKernelError, UnprofitableError, UnsupportedError
from stagedflow._compiler.frontend.supported_primitives import find_unsupported_reason
from stagedflow._compiler.kernel import Backend, Kernel
from stagedflow._compiler.schedule import selection
from stagedflow._compiler.schedule.size_limits import check_size_limits
from stagedflow._cost.model import get_cost_model
from stagedflow._ir import array_sizes, traits, walk
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.views import as_arrays
from stagedflow._passes import gradient_pairs
from stagedflow._passes.batch_axes import nested_kernels
from stagedflow._passes.batch_axes.inference import infer_batch_axes
from stagedflow._passes.batch_axes.tile_sizes import propose_tilings
from stagedflow._passes.batch_axes.tiling import (
    Tiling,
    create_tile_program,
    get_split_result_types,
    join_results,
    split_operands,
)
from stagedflow._passes.context import Loop, PassContext
from stagedflow._passes.invariants import hoist_invariants
from stagedflow._passes.kernel_records import report_kernel
from stagedflow._passes.kernels import trace_loop
from stagedflow._passes.loop_rewriting import apply_pass
from stagedflow._passes.sparse_updates import sparsify_updates
from stagedflow._passes.weight_layouts import transpose_weights

NAME = "batch_axes"
# In CPU seconds on every target, as a measure of size. With less in a step, one thread or thread block does as well.
MIN_STEP_SECONDS = 4e-7
# The least in all: for any loop, and for one whose tiles would keep the loop around it from being a kernel.
MIN_TOTAL_SECONDS, MIN_NESTED_SECONDS = 5e-5, 1e-3
MIN_SECONDS_PER_CARRY_ELEMENT = 1.6e-9
# Tiles that gain this much over XLA are not compared with a kernel of the whole loop, which takes time to generate.
_CLEAR_SPEEDUP = 2.5


def _check_loop(loop: Loop, min_seconds: float) -> None:
    """Raise `NoKernelError` if no tiling of `loop` could be a profitable kernel."""
    estimate_seconds = get_cost_model(None).estimate_jaxpr_seconds
    if estimate_seconds(loop.body) < MIN_STEP_SECONDS:
        raise UnprofitableError("the loop is too small to divide")
    if (seconds := estimate_seconds(jaxpr := trace_loop(loop))) < min_seconds:
        raise UnprofitableError("the loop is too small to divide")
    if seconds < MIN_SECONDS_PER_CARRY_ELEMENT * array_sizes.count_total_elements(loop.inputs[1]):
        raise UnprofitableError("a copy of the loop's carry would take longer than tiling saves")
    if find_unsupported_reason(jaxpr) is not None:
        raise UnsupportedError("no kernel can hold the loop")
    is_rewritable = all(traits.is_rewritable(eqn, exactly=True) for eqn in walk.walk(jaxpr))
    if gradient_pairs.find_outermost_passes(jaxpr) or not is_rewritable:
        raise UnsupportedError("the body has a rematerializing gradient, a barrier or an array on an explicit mesh")


def _has_faster_kernel(program: BatchedProgram, backend: Backend, seconds: float) -> bool:
    try:
        return selection.find_fastest_kernel(program, backend)[0] < seconds
    except NoKernelError:
        return False


def _select_tiling(jaxpr: Jaxpr, backend: Backend, baseline: BatchedProgram | None) -> tuple[Kernel, Tiling]:
    """`baseline` is what XLA would run, if that is not `jaxpr`."""
    reason = "its elements interact along every axis, or their partial sums would be too large"
    candidates: dict[selection.Candidate, Tiling] = {}
    untiled = BatchedProgram.create_unbatched(jaxpr)
    selection.check_dots_are_small(untiled, backend)
    for tiling in propose_tilings(jaxpr, infer_batch_axes(jaxpr), backend.target):
        try:
            program = dataclasses.replace(create_tile_program(jaxpr, tiling), is_tiling=True)
            check_size_limits(program.jaxpr, has_all_cores=backend.target.has_thread_blocks)
            candidates |= dict.fromkeys(selection.find_candidates(program, backend), tiling)
        except NoKernelError as error:
            reason = str(error)
        if any(map(selection.ends_search, candidates)):
            break
    if not candidates:
        raise NoKernelError(reason)
    seconds, xla_seconds = min(seconds for seconds, _ in candidates), backend.cost_model.estimate_xla_seconds(untiled)
    if (
        baseline is None
        and seconds < xla_seconds < _CLEAR_SPEEDUP * seconds
        and _has_faster_kernel(untiled, backend, seconds)
    ):
        raise UnprofitableError("a kernel of the whole loop is estimated to be faster")
    kernel = selection.select_candidate(list(candidates), baseline or untiled)
    return kernel, next(tiling for (_, other), tiling in candidates.items() if other is kernel)


def run_in_tiles(loop: Loop, context: PassContext, is_in_kernel_candidate: bool) -> list[Array] | None:
    """Return the results of `loop`, or None if it has no batch axis or a kernel over its tiles is not profitable."""
    if context.target is None or not context.is_pass_enabled(NAME):
        return None
    min_seconds = MIN_NESTED_SECONDS if is_in_kernel_candidate else MIN_TOTAL_SECONDS
    baseline = None
    if nested_kernels.has_only_mappable_kernels(loop.body):
        baseline = BatchedProgram.create_unbatched(trace_loop(loop))
        baseline = dataclasses.replace(baseline, kernel_seconds=nested_kernels.estimate_nested_seconds(baseline.jaxpr))
        loop = loop.map_bodies(nested_kernels.run_with_maps)
    try:
        _check_loop(loop, min_seconds)
        # These remove work, which tiles would only divide or repeat.
        for rewrite in (sparsify_updates, hoist_invariants, transpose_weights):
            loop = apply_pass(rewrite, loop, context)
        _check_loop(loop, min_seconds)
        kernel, tiling = _select_tiling(jaxpr := trace_loop(loop), context.create_backend(), baseline)
    except NoKernelError as error:
        return context.report_missed(NAME, str(error))
    context.report_applied(
        NAME, ", ".join(f"an axis of {axis.size} in tiles of {n}" for axis, n in tiling.tile_sizes.items())
    )
    with report_kernel(context, kernel, BatchedProgram.create_unbatched(jaxpr)):
        operands = split_operands(jaxpr, tiling, as_arrays(loop.operands))
        tiles = kernel.bind(operands, get_split_result_types(jaxpr, tiling))
    return join_results(jaxpr, tiling, tiles)
