"""Compiling the batched call that `vmap` leaves of a region."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import ShapedArray, get_array_type
from stagedflow._compat.jaxprs import Aval
from stagedflow._compat.lowering import Target
from stagedflow._compiler.errors import NoKernelError
from stagedflow._compiler.schedule.selection import Policy
from stagedflow._ir import values
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._passes import gradient_pairs, step_counts
from stagedflow._passes.context import KERNELS, PassContext
from stagedflow._passes.gradient_kernels import bind_gradient_pass
from stagedflow._passes.kernels import bind_kernel, create_context, get_policy, iterate_outermost
from stagedflow._passes.loop_rewriting import prepare_for_kernel
from stagedflow._passes.site_labels import label_element_program


def _bind_with_counters(
    context: PassContext, program: BatchedProgram, args: Sequence[Array], out_avals: Sequence[Aval], policy: Policy
) -> list[Array]:
    are_counters = step_counts.find_unbatched_counters(program)
    axes = [
        (0,) * len(program.sizes) if flag else batch_axes
        for flag, batch_axes in zip(are_counters, program.results, strict=True)
    ]
    avals = [
        ShapedArray(program.sizes, get_array_type(y).dtype) if flag else y
        for flag, y in zip(are_counters, out_avals, strict=True)
    ]
    results = bind_kernel(context, dataclasses.replace(program, results=axes), args, avals, policy)
    return [
        values.cast_like(jnp.max(y), aval) if flag else y
        for flag, y, aval in zip(are_counters, results, out_avals, strict=True)
    ]


def run_batched(program: BatchedProgram, out_avals: Sequence[Aval], target: Target, *args: Array) -> list[Array] | None:
    """Evaluate a batched call as a kernel, or return None for its batched equations to be used."""
    if not any(iterate_outermost(program.jaxpr)):
        return None
    program = label_element_program(program)
    context = create_context(target, program.jaxpr)
    pair = gradient_pairs.get_pair(program.jaxpr.eqns[-1])
    if pair is not None and gradient_pairs.is_pass_of(program.jaxpr, pair):
        if (refusal := gradient_pairs.find_refusal(pair, target)) is not None:
            return context.report_missed(KERNELS, refusal)
        return bind_gradient_pass(context, program, args, out_avals)
    if not context.allows_kernels(is_batched=True):
        return None
    try:
        policy = get_policy(target, program.jaxpr)
        element = dataclasses.replace(program, jaxpr=prepare_for_kernel(target, jaxprs.lower_types(program.jaxpr)))
        return _bind_with_counters(context, element, args, out_avals, policy)
    except NoKernelError as reason:
        return context.report_missed(KERNELS, str(reason))
