"""Compiles a loop, with all its batch elements, as one kernel."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

from jax import Array

from stagedflow._compat import jaxprs, samplers
from stagedflow._compat.avals import get_stacked_aval, typeof
from stagedflow._compat.jaxprs import Aval, Eqn, Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._compat.transforms import create_unnamed_axis
from stagedflow._compiler.backends import get_backend
from stagedflow._compiler.errors import NoKernelError, SlowKernelError, UnsupportedError
from stagedflow._compiler.frontend import supported_primitives
from stagedflow._compiler.schedule.selection import Policy, select_kernel
from stagedflow._compiler.schedule.size_limits import suits_a_cpu_kernel
from stagedflow._ir import dataflow, equinox, sites, traits, walk
from stagedflow._ir.batched_program import BatchedProgram, get_batched_program
from stagedflow._ir.graph import DefUseGraph, get_def_use_graph
from stagedflow._ir.lists import filter_list
from stagedflow._ir.region import run_in_region
from stagedflow._ir.views import Cond, Scan, as_arrays, view
from stagedflow._passes import convolution_layouts, gradient_pairs
from stagedflow._passes.batch_partitioning import BatchPartitioning
from stagedflow._passes.context import KERNELS, Loop, PassContext
from stagedflow._passes.kernel_records import report_kernel
from stagedflow._passes.loop_rewriting import prepare_for_kernel
from stagedflow._passes.partial_kernels import outline_segments

# If a kernel is too slow, no code is generated again for a loop that has this many equations and this part of its time.
_MIN_SKIPPED_EQUATIONS, _DOMINANT_FRACTION = 60, 0.9


def _remove_unused_operands(program: BatchedProgram, args: Sequence[Array]) -> tuple[BatchedProgram, list[Array]]:
    """XLA would still compute them, and copy them into the kernel's layout."""
    is_used = dataflow.find_used_inputs(program.jaxpr)
    jaxpr = program.jaxpr if all(is_used) else jaxprs.prune(program.jaxpr, True, is_used)[0]
    return dataclasses.replace(program, jaxpr=jaxpr, operands=filter_list(program.operands, is_used)), filter_list(
        args, is_used
    )


def iterate_outermost(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """Yield the loops and branches of `jaxpr` that are in no other."""
    for eqn in jaxpr.eqns:
        if (operation := view(eqn)) is None or (isinstance(operation, Cond) and operation.platforms):
            yield from (inner for body in traits.get_subjaxprs(eqn) for inner in iterate_outermost(body))
        else:
            yield eqn


def _partition_batch(
    context: PassContext, program: BatchedProgram, args: Sequence[Array], policy: Policy
) -> BatchPartitioning | None:
    if context.target is None or not context.target.partitioned:
        return None
    try:
        return BatchPartitioning.create(program, args)
    except UnsupportedError:
        if policy is Policy.REQUIRED:  # XLA then runs the whole kernel on each device
            return None
        raise


def bind_kernel(
    context: PassContext,
    program: BatchedProgram,
    args: Sequence[Array],
    out_avals: Sequence[Aval],
    policy: Policy,
    baseline: BatchedProgram | None = None,
) -> list[Array]:
    """Raises `NoKernelError` if XLA should run `baseline` instead, which is `program` by default."""
    assert context.target is not None
    if not context.target.partitioned:  # if it is, any operand may be the only one that has the mesh
        program, args = _remove_unused_operands(program, args)
    partitioning = _partition_batch(context, program, args, policy)
    local_program = partitioning.get_local_program(program) if partitioning else program
    kernel = select_kernel(local_program, context.create_backend(), policy, baseline)
    with report_kernel(context, kernel, baseline or local_program, is_partitioned=partitioning is not None):
        return partitioning.run(program, kernel.bind, args, out_avals) if partitioning else kernel.bind(args, out_avals)


def get_policy(target: Target, jaxpr: Jaxpr) -> Policy:
    """Return the policy for a kernel around passes of gradient pairs. Raises `NoKernelError` if one stays with XLA."""
    if gradient_pairs.has_unpaired_loop(jaxpr):
        raise UnsupportedError(gradient_pairs.UNPAIRED_LOOP)
    pairs = [pair for eqn in gradient_pairs.find_outermost_passes(jaxpr) if (pair := gradient_pairs.get_pair(eqn))]
    for pair in pairs:
        if (reason := gradient_pairs.find_refusal(pair, target)) is not None:
            raise UnsupportedError(reason)
    return Policy.REPRODUCIBLE if pairs else Policy.OPTIONAL


def _find_dominant_loops(context: PassContext, jaxpr: Jaxpr) -> Iterator[Eqn]:
    """Yield the nested long loops that each take nearly all the time of the one around them, or of `jaxpr`."""
    estimate_seconds = partial(context.cost_model.estimate_equations_seconds, with_overhead=True)
    for eqn in jaxpr.eqns:
        is_long = isinstance(loop := view(eqn), Loop) and len(walk.collect_nested_eqns(eqn)) >= _MIN_SKIPPED_EQUATIONS
        if is_long and estimate_seconds([eqn]) >= _DOMINANT_FRACTION * estimate_seconds(jaxpr.eqns):
            yield eqn
            yield from _find_dominant_loops(context, cast(Loop, loop).body)


def _bind_optional_kernel(
    context: PassContext,
    program: BatchedProgram,
    args: Sequence[Array],
    out_avals: Sequence[Aval],
    baseline: BatchedProgram | None = None,
) -> list[Array]:
    """`program.jaxpr` is flattened, so its only regions are passes of gradient pairs."""
    assert context.target is not None
    try:
        if (policy := get_policy(context.target, program.jaxpr)) is Policy.REPRODUCIBLE:
            if any(map(get_batched_program, walk.walk(program.jaxpr))):
                raise UnsupportedError(supported_primitives.HAS_INNER_KERNEL)
            program = dataclasses.replace(program, jaxpr=prepare_for_kernel(context.target, program.jaxpr))
        return bind_kernel(context, program, args, out_avals, policy, baseline)
    except SlowKernelError as error:
        context.slow_loops.update(dict.fromkeys(_find_dominant_loops(context, program.jaxpr), str(error)))
        raise


def _try_bind_kernel(
    context: PassContext,
    program: BatchedProgram,
    args: Sequence[Array],
    out_avals: Sequence[Aval],
    baseline: BatchedProgram | None = None,
) -> list[Array] | None:
    try:
        return _bind_optional_kernel(context, program, args, out_avals, baseline)
    except NoKernelError as error:
        return context.report_missed(KERNELS, str(error))


def create_context(target: Target, jaxpr: Jaxpr) -> PassContext:
    """Return the context for one kernel of all of `jaxpr`."""
    return PassContext(target, tuple(filter(None, map(sites.get_site, iterate_outermost(jaxpr)))))


def trace_loop(loop: Loop) -> Jaxpr:
    """Return a jaxpr whose only equation is `loop`."""
    return jaxprs.trace_primitive(loop.primitive, list(map(typeof, loop.operands)), **loop.params)


def steps_as_lanes(loop: Scan, context: PassContext) -> list[Array] | None:
    """The steps of a scan with no carry, such as a `map`, are independent, and so can be batch elements."""
    if not isinstance(loop.length, int) or loop.length < 2:
        return None
    in_axes = [None] * len(loop.consts) + [0] * len(loop.xs)
    program = BatchedProgram.create_unbatched(loop.body).add_vmap(
        create_unnamed_axis(loop.length), in_axes, [0] * len(loop.ys)
    )
    out_avals = [get_stacked_aval(loop.length, y) for y in loop.ys]
    return _try_bind_kernel(
        context,
        program,
        as_arrays(loop.operands),
        out_avals,
        baseline=BatchedProgram.create_unbatched(trace_loop(loop)),
    )


def is_sampler(eqn: Eqn) -> bool:
    return eqn.primitive in samplers.EXPANSIONS and traits.can_reorder_batch(eqn)


def _should_expand_sampler(sampler: Eqn, context: PassContext) -> bool:
    """On a GPU, JAX's own form of a sampler is far faster than its expansion would be outside a kernel."""
    if context.target is None or not context.allows_kernels():
        return False
    if context.is_cpu:
        return True
    return supported_primitives.is_supported(sampler) and get_backend(context.target).find_unavailable_reason() is None


def has_work(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` has a loop, or will have one when it is lowered."""
    return walk.has_loop(jaxpr) or any(is_sampler(eqn) or equinox.get_equinox_name(eqn) for eqn in walk.walk(jaxpr))


def run_as_one_kernel(context: PassContext, jaxpr: Jaxpr, *args: Array) -> list[Array] | None:
    """Evaluate all of `jaxpr`, including what was hoisted from its loops, as one kernel, or return None."""
    has_loop_and_more = len(jaxpr.eqns) > 1 and any(isinstance(view(eqn), Loop) for eqn in jaxpr.eqns)
    if not (has_loop_and_more and context.is_cpu and context.allows_kernels()) or any(map(is_sampler, jaxpr.eqns)):
        return None
    assert context.target is not None
    merged = dataclasses.replace(context, sites=create_context(context.target, jaxpr).sites)
    try:
        return _bind_optional_kernel(merged, BatchedProgram.create_unbatched(jaxpr), args, jaxpr.out_avals)
    except NoKernelError:  # each loop is then tried alone, and gets a reason of its own
        return None


def _has_slow_convolution(jaxpr: Jaxpr, context: PassContext) -> bool:
    return context.is_cpu and any(map(convolution_layouts.has_slow_layout, walk.walk(jaxpr)))


def _try_loop_kernel(context: PassContext, eqn: Eqn, inputs: list[Array], graph: DefUseGraph) -> list[Array] | None:
    if not context.allows_kernels():
        return None
    if eqn in context.slow_loops and not context.is_forced:
        return context.report_missed(KERNELS, context.slow_loops[eqn])
    loop, operands = isolate_equation(eqn, inputs, graph)
    return _try_bind_kernel(context, BatchedProgram.create_unbatched(loop), operands, loop.out_avals)


def _run_segment(context: PassContext, segment: Jaxpr, args: list[Array]) -> list[Array]:
    results = _try_bind_kernel(context, BatchedProgram.create_unbatched(segment), args, segment.out_avals)
    return results or run_as_kernels(context, segment, *args, is_in_loop=True)


def run_as_kernels(context: PassContext, jaxpr: Jaxpr, *args: Array, is_in_loop: bool = False) -> list[Array]:
    """Evaluate `jaxpr`, with a kernel for each outermost loop that selection accepts.

    If `jaxpr` `is_in_loop`, XLA runs that loop, and each long segment of `jaxpr` may be a kernel too.
    """
    has_segments = is_in_loop and context.is_cpu and context.allows_kernels()
    jaxpr, segments = outline_segments(jaxpr, context.cost_model) if has_segments else (jaxpr, set())

    def rewrite_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        if eqn in segments:
            return _run_segment(context, eqn.params["call_jaxpr"], inputs)
        if is_sampler(eqn) and _should_expand_sampler(eqn, context):
            return run_in_region(lambda *xs: [samplers.EXPANSIONS[eqn.primitive](*xs, **eqn.params)], *inputs)
        if is_in_loop and context.is_cpu and convolution_layouts.has_slow_layout(eqn):
            if not context.is_pass_enabled(convolution_layouts.NAME):
                return None
            context.report_applied(convolution_layouts.NAME)
            return convolution_layouts.convolve_channels_last(eqn, inputs)
        if (operation := view(eqn, inputs)) is None:
            return None
        is_loop = isinstance(operation, Loop)
        inner_context = context.create_child()
        if is_loop and (results := _try_loop_kernel(inner_context, eqn, inputs, get_def_use_graph(jaxpr))) is not None:
            return results
        may_have_segments = is_loop and context.is_cpu and not suits_a_cpu_kernel(eqn)
        if not (may_have_segments or any(has_work(x) or _has_slow_convolution(x, context) for x in operation.bodies)):
            return None
        return operation.map_bodies(partial(run_as_kernels, inner_context, is_in_loop=is_in_loop or is_loop)).bind()

    return walk.evaluate(jaxpr, args, rewrite_equation)


def _is_splat(eqn: Eqn) -> bool:
    is_fill = traits.get_name(eqn) in ("undefined", "broadcast_in_dim")
    return is_fill and traits.is_plain(eqn) and not dataflow.find_free_variables([eqn])


def isolate_equation(eqn: Eqn, inputs: list[Array], graph: DefUseGraph) -> tuple[Jaxpr, list[Array]]:
    """Return a jaxpr of `eqn`, and its operands. Literals and splats stay in the jaxpr, for a kernel to fold."""
    operands = {atom: x for atom, x in zip(eqn.invars, inputs, strict=True) if isinstance(atom, jaxprs.Var)}
    splats = {var: producer for var in operands if (producer := graph.get_defining_eqn(var)) and _is_splat(producer)}
    operands = {var: x for var, x in operands.items() if var not in splats}
    return jaxprs.make_jaxpr(list(operands), eqn.outvars, [*splats.values(), eqn]), list(operands.values())
