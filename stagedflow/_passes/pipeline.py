"""The order in which passes are applied to a loop: before autodiff, and when it is lowered."""

from collections.abc import Sequence
from functools import partial

from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._compiler.frontend.supported_primitives import find_unsupported_reason
from stagedflow._ir import sites
from stagedflow._ir.options import DEFAULTS, Options
from stagedflow._ir.views import Scan
from stagedflow._passes import callback_guard, gradient_pairs, kernels, log, site_outcomes
from stagedflow._passes.batch_axes.selection import run_in_tiles
from stagedflow._passes.callbacks import run_between_callbacks
from stagedflow._passes.context import HAS_PROGRESS_BAR, KERNELS, Loop, PassContext
from stagedflow._passes.flatten import flatten_jaxpr
from stagedflow._passes.gradient_kernels import run_gradient_pass
from stagedflow._passes.invariants import hoist_invariants
from stagedflow._passes.loop_rewriting import (
    apply_pass,
    apply_portable_passes,
    rewrite_loops,
    rewrite_loops_portably,
)
from stagedflow._passes.progress_bar import add_progress_bar
from stagedflow._passes.recompute import rematerialize_residuals
from stagedflow._passes.strip_mining import run_strip_mined
from stagedflow._passes.unrolled_while import unroll_whiles
from stagedflow._passes.weight_layouts import transpose_weights


def optimize_before_autodiff(loop: Scan, saves_residuals: bool, unperturbed: Sequence[Array]) -> Scan:
    """Autodiff would save or rematerialize an invariant once for each step. The platform is not yet known."""
    context = PassContext(unperturbed_ids=frozenset(map(id, unperturbed)))
    loop = apply_pass(hoist_invariants, loop, context)
    return apply_pass(rematerialize_residuals, loop, context) if saves_residuals else loop


def _run_sequentially(loop: Loop, context: PassContext) -> list[Array]:
    may_be_kernel = context.allows_kernels() and all(find_unsupported_reason(body) is None for body in loop.bodies)
    loop = apply_portable_passes(loop, context, partial(_run_loop, is_in_kernel_candidate=may_be_kernel))
    # After strip mining, the transpose would be repeated for each block.
    loop = apply_pass(transpose_weights, loop, context)
    return run_strip_mined(loop, context) or loop.bind()


def _run_loop(
    loop: Loop, context: PassContext, may_reorder: bool = True, is_in_kernel_candidate: bool = False
) -> list[Array]:
    if (guarded_results := callback_guard.run_guarded(loop, partial(_run_sequentially, context=context))) is not None:
        return guarded_results
    may_be_kernel = may_reorder and context.allows_kernels()
    if may_be_kernel and (results := run_between_callbacks(loop, context, _run_loop)) is not None:
        return results
    # The other passes would give a map a carry. Hoisting may remove operations that a kernel does not support.
    if may_be_kernel and isinstance(loop, Scan) and not loop.carry:
        loop = apply_pass(hoist_invariants, loop, context)
        return kernels.steps_as_lanes(loop, context) or _run_sequentially(loop, context)
    tiled_results = run_in_tiles(loop, context, is_in_kernel_candidate) if may_be_kernel else None
    return tiled_results or _run_sequentially(loop, context)


def _optimize_loops(context: PassContext, flat_jaxpr: Jaxpr, options: Options) -> Jaxpr:
    run_loop = partial(_run_loop, may_reorder=options.progress is None)  # a progress bar counts sequential steps
    return rewrite_loops(run_loop, context, flat_jaxpr)


def _optimize_jaxpr(target: Target, jaxpr: Jaxpr, options: Options, is_gradient_pass: bool = False) -> Jaxpr:
    """Flatten `jaxpr`, apply the passes to its loops, and add any progress bar."""
    context = PassContext(target, is_rematerialized=is_gradient_pass)
    options = options._replace(progress=None) if target.exported else options
    unrolled = unroll_whiles(jaxpr, options.unroll) if options.progress is None else jaxpr
    flat_jaxpr = flatten_jaxpr(target, unrolled, inlines_pairs=options.pair is not None)
    optimized = (
        rewrite_loops_portably(context, flat_jaxpr)
        if is_gradient_pass
        else _optimize_loops(context, flat_jaxpr, options)
    )
    jaxprs.check_jaxpr_in_debug_mode(optimized)
    if options.progress is None:
        return optimized
    kernels.create_context(target, optimized).report_missed(KERNELS, HAS_PROGRESS_BAR)
    return add_progress_bar(optimized, options.progress, options.max_steps if options.is_counted else None)


def _run_without_kernels(target: Target, jaxpr: Jaxpr, options: Options, reason: str, *args: Array) -> list[Array]:
    """Run a forward or backward pass in XLA, with its inner loops, since the other pass rematerializes those."""
    PassContext(target, tuple(site_outcomes.collect_sites(jaxpr))).report_missed(KERNELS, reason)
    with log.disable_passes(KERNELS):
        return jaxprs.run(_optimize_jaxpr(target, jaxpr, options, is_gradient_pass=True), *args)


def _run_region(target: Target, call_jaxpr: Jaxpr, options: Options, *args: Array) -> list[Array]:
    if not kernels.has_work(call_jaxpr):
        return jaxprs.run(call_jaxpr, *args)
    if options.pair is not None:
        if (reason := gradient_pairs.find_refusal(options.pair, target)) is None:
            return run_gradient_pass(target, options.pair, call_jaxpr, *args)
        return _run_without_kernels(target, call_jaxpr, options, reason, *args)
    if gradient_pairs.has_unpaired_loop(call_jaxpr):
        return _run_without_kernels(target, call_jaxpr, options, gradient_pairs.UNPAIRED_LOOP, *args)
    context, optimized = PassContext(target), _optimize_jaxpr(target, call_jaxpr, options)
    return kernels.run_as_one_kernel(context, optimized, *args) or kernels.run_as_kernels(context, optimized, *args)


def run_optimized(target: Target, *args: Array, call_jaxpr: Jaxpr, options: Options = DEFAULTS) -> list[Array]:
    """Evaluate a region, to which no further transformation will be applied."""
    run = partial(_run_region, target, call_jaxpr, options)
    if not sites.is_tracking():
        return run(*args)
    final_jaxpr = jaxprs.trace_closed(run, list(map(typeof, args)))
    site_outcomes.record_outcomes(final_jaxpr, target.platforms)
    return jaxprs.run(final_jaxpr, *args)
