"""Applying passes to each loop of a jaxpr, and the passes that are valid for every platform and every kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar, cast

from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._ir import walk
from stagedflow._ir.views import view
from stagedflow._passes.context import Loop, LoopPass, PassContext
from stagedflow._passes.flatten import flatten_jaxpr
from stagedflow._passes.invariants import hoist_invariants
from stagedflow._passes.sparse_updates import sparsify_updates

L = TypeVar("L", bound=Loop)
RunLoop = Callable[[Loop, PassContext], list[Array]]


def apply_pass(loop_pass: LoopPass[L] | LoopPass[Loop], loop: L, context: PassContext) -> L:
    """Return `loop` itself if the pass is disabled or does not apply. No pass changes the kind of a loop."""
    return cast(L, (context.is_pass_enabled(loop_pass.name) and loop_pass.rewrite(loop, context)) or loop)


def map_outermost_loops(run_loop: RunLoop, context: PassContext, jaxpr: Jaxpr, *args: Array) -> list[Array]:
    """Evaluate `jaxpr`, with `run_loop` for each of its outermost loops."""

    def run_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        if isinstance(operation := view(eqn, inputs), Loop):
            return run_loop(operation, context.create_child())
        if operation is not None and any(map(walk.has_loop, operation.bodies)):
            return operation.map_bodies(partial(map_outermost_loops, run_loop, context)).bind()
        return None

    return walk.evaluate(jaxpr, args, run_equation)


def rewrite_loops(run_loop: RunLoop, context: PassContext, flat_jaxpr: Jaxpr) -> Jaxpr:
    run = partial(map_outermost_loops, run_loop, context, flat_jaxpr)
    return jaxprs.prune(jaxprs.trace_closed(run, flat_jaxpr.in_avals, flat_jaxpr.debug_info))[0]


def apply_portable_passes(loop: Loop, context: PassContext, run_inner: RunLoop) -> Loop:
    # Outer loops first, so that an inner loop can add to the accumulator of the outer one.
    loop = apply_pass(sparsify_updates, loop, context)
    # Inner loops first, so that a value hoisted from an inner loop can be hoisted again.
    if any(map(walk.has_loop, loop.bodies)):
        loop = loop.map_bodies(partial(map_outermost_loops, run_inner, context))
    return apply_pass(hoist_invariants, loop, context)


def _run_with_portable_passes(loop: Loop, context: PassContext) -> list[Array]:
    return apply_portable_passes(loop, context, _run_with_portable_passes).bind()


def rewrite_loops_portably(context: PassContext, flat_jaxpr: Jaxpr) -> Jaxpr:
    """These passes preserve the arithmetic of a step, so a forward pass and its rematerialization still agree."""
    return rewrite_loops(_run_with_portable_passes, context, flat_jaxpr)


def prepare_for_kernel(target: Target, jaxpr: Jaxpr) -> Jaxpr:
    """Inline everything in the program of one batch element, and optimize its loops."""
    return rewrite_loops_portably(
        PassContext(target, is_batch_element=True),
        flatten_jaxpr(target, jaxpr, is_kernel_body=True),
    )
