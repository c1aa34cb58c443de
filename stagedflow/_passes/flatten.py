"""Inline every call and resolve each cond that the platform or a constant decides, so passes see flat bodies."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax import Array

from stagedflow._cache.signature import has_lowering_options
from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._compiler.frontend.supported_primitives import find_unsupported_reason
from stagedflow._cost.model import get_cost_model
from stagedflow._ir import equinox, inlining, values, walk
from stagedflow._ir.batched_program import BatchedProgram, get_batched_program
from stagedflow._ir.dead_carries import eliminate_dead_carries
from stagedflow._ir.views import Cond, as_arrays, view
from stagedflow._passes import gradient_pairs
from stagedflow._passes.context import PassContext
from stagedflow._passes.unrolled_while import unroll_whiles

# The `platforms` of a cond whose first branch is only for a CPU that will get kernels.
KERNEL_BRANCH_PLATFORMS = (("kernels",), None)
# A batched call in a loop is inlined into that loop's kernel if it takes no longer than this, the cost of a call.
_MAX_INLINED_SECONDS = 2e-6
# So is one that takes at most this part of a step, since the rest of the step gains more from a kernel.
_MAX_INLINED_FRACTION = 0.15


def _find_static_branch(cond: Cond, target: Target) -> Jaxpr | None:
    if cond.platforms is None:
        return cond.branches[int(cond.index)] if isinstance(cond.index, int | np.generic | np.ndarray) else None
    if cond.platforms == KERNEL_BRANCH_PLATFORMS:
        return cond.branches[0 if target.is_cpu and PassContext(target).allows_kernels() else 1]
    branches = list(zip(cond.platforms, cond.branches, strict=True))
    selected = {
        next((branch for platforms, branch in branches if platforms is None or name in platforms), None)
        for name in target.platforms
    }
    return selected.pop() if len(selected) == 1 else None


def _should_inline(program: BatchedProgram, max_seconds: float) -> bool:
    """A pass of a gradient pair is never inlined: its batched call makes either all of it a kernel or none."""
    if max_seconds < 0 or max_seconds == math.inf:
        return max_seconds > 0
    # The enclosing kernel runs the batch sequentially, as a CPU does, on every target.
    is_small = program.batch_size * get_cost_model(None).estimate_jaxpr_seconds(program.jaxpr) <= max_seconds
    return is_small and not gradient_pairs.find_outermost_passes(program.jaxpr)


def _get_inlining_limit(body: Jaxpr, may_be_cpu_kernel: bool) -> float:
    """Return the seconds up to which a batched call in a loop with this `body` is inlined."""
    programs = [program for eqn in walk.walk(body) if (program := get_batched_program(eqn))]
    if not (programs and may_be_cpu_kernel) or find_unsupported_reason(body, True) is not None:
        return _MAX_INLINED_SECONDS
    limit = max(_MAX_INLINED_SECONDS, _MAX_INLINED_FRACTION * get_cost_model(None).estimate_jaxpr_seconds(body))
    # If one call remains, the loop can be a kernel only along its batch axis, which an inlined while loop would couple.
    return limit if all(_should_inline(program, limit) for program in programs) else -1


def flatten_jaxpr(target: Target, jaxpr: Jaxpr, is_kernel_body: bool = False, inlines_pairs: bool = False) -> Jaxpr:
    """Batched calls are kept, to become kernels, unless `is_kernel_body` says that `jaxpr` is a kernel's body.

    The passes of gradient pairs are kept unless `is_kernel_body` or `inlines_pairs` is set.
    """
    may_be_kernel = is_kernel_body or PassContext(target).allows_kernels()

    def run(jaxpr: Jaxpr, *args: Array, max_inlined_seconds: float = math.inf if is_kernel_body else -1) -> list[Array]:
        return walk.evaluate(jaxpr, args, partial(run_equation, jaxpr, max_inlined_seconds))

    def run_equation(
        parent: Jaxpr, max_inlined_seconds: float, eqn: Eqn, inputs: list[Array]
    ) -> Sequence[Array] | None:
        inline = partial(run, max_inlined_seconds=max_inlined_seconds)
        if (program := get_batched_program(eqn)) is not None and (
            inlines_pairs or _should_inline(program, max_inlined_seconds)
        ):
            return inline(eqn.params["call_jaxpr"], *inputs)
        if (body := inlining.get_inlinable_body(eqn, target)) is not None:
            return inline(body, *inlining.prepare_call_inputs(eqn, inputs))
        if may_be_kernel and (expand := equinox.get_expansion(eqn, parent, is_kernel_body)) is not None:
            body, consts = jaxprs.trace_flat(lambda: jax.tree.leaves(expand(*inputs)), [])
            return inline(body, *consts)
        if gradient_pairs.get_pair(eqn) is not None and not (is_kernel_body or inlines_pairs):
            return None
        if eqn.primitive is values.constant_p:
            return inputs
        if has_lowering_options(eqn) and eqn.params["options"].progress is None:
            return inline(unroll_whiles(eqn.params["call_jaxpr"], eqn.params["options"].unroll), *inputs)
        if (operation := view(eqn, inputs)) is None:
            return None
        if not isinstance(operation, Cond):
            limit = max(max_inlined_seconds, _get_inlining_limit(operation.body, target.is_cpu and may_be_kernel))
            return operation.map_bodies(partial(run, max_inlined_seconds=limit)).bind()
        branch = _find_static_branch(operation, target)
        return operation.map_bodies(inline).bind() if branch is None else inline(branch, *as_arrays(operation.args))

    flat_jaxpr = jaxprs.trace_closed(
        lambda *args: run(jaxpr, *args), jaxpr.in_avals, jaxpr.debug_info.with_unknown_names()
    )
    return eliminate_dead_carries(flat_jaxpr)
