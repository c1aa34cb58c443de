"""Compiling one pass of a gradient pair whose verdict is for kernels."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import ShapedArray
from stagedflow._compat.jaxprs import Aval, Eqn, Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._compiler.errors import NoKernelError
from stagedflow._compiler.schedule.selection import Policy
from stagedflow._ir import array_sizes, inlining, traits, walk
from stagedflow._ir.batched_program import BatchedProgram, get_batched_program
from stagedflow._ir.gradient_pair import GradientPair
from stagedflow._ir.graph import get_def_use_graph
from stagedflow._passes import gradient_pairs, step_counts
from stagedflow._passes.context import PassContext
from stagedflow._passes.kernels import bind_kernel, create_context, isolate_equation
from stagedflow._passes.loop_rewriting import prepare_for_kernel

# A kernel of a loop alone updates its checkpoints in place. One that has more around the loop copies them.
_MAX_COPIED_BYTES = 64 << 10


def bind_gradient_pass(
    context: PassContext, program: BatchedProgram, args: Sequence[Array], out_avals: Sequence[Aval]
) -> list[Array]:
    """Bind one pass of a pair whose verdict is for kernels."""
    assert context.target is not None
    program = dataclasses.replace(program, jaxpr=prepare_for_kernel(context.target, jaxprs.lower_types(program.jaxpr)))
    try:
        if (programs := step_counts.pad_to_longest(program)) is not None:
            counting, program = programs
            counts = bind_kernel(context, counting, args, [ShapedArray(program.sizes, np.dtype("i4"))], Policy.REQUIRED)
            args = [*args, jnp.max(counts[0])]
        return bind_kernel(context, program, args, out_avals, Policy.REQUIRED)
    except NoKernelError as reason:
        raise RuntimeError(
            f"Both passes of a loop's gradient must be kernels to round alike, but one cannot be, because {reason}. "
            'Differentiate the loop inside `stagedflow.disable_passes("kernels")`.'
        ) from None


def run_gradient_pass(target: Target, pair: GradientPair, jaxpr: Jaxpr, *args: Array) -> list[Array]:
    """Evaluate one pass of `pair`, whose verdict is for kernels, with every loop in one."""
    if not walk.has_loop(jaxpr):
        return jaxprs.run(jaxpr, *args)
    is_small = array_sizes.count_total_bytes(jaxpr.invars) <= _MAX_COPIED_BYTES
    if is_small and not gradient_pairs.has_batched_pass(jaxpr, pair):
        return bind_gradient_pass(
            create_context(target, jaxpr), BatchedProgram.create_unbatched(jaxpr), args, jaxpr.out_avals
        )
    run = partial(run_gradient_pass, target, pair)

    def rewrite_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        if (program := get_batched_program(eqn)) is not None and gradient_pairs.is_pass_of(program.jaxpr, pair):
            return None
        if not any(map(walk.has_loop, traits.get_subjaxprs(eqn))):
            return None
        if gradient_pairs.get_pair(eqn) is not None:
            return run(eqn.params["call_jaxpr"], *inputs)
        if program is None and (body := inlining.get_inlinable_body(eqn, target)) is not None:
            return run(body, *inputs)
        isolated, operands = isolate_equation(eqn, inputs, get_def_use_graph(jaxpr))
        return bind_gradient_pass(
            create_context(target, isolated), BatchedProgram.create_unbatched(isolated), operands, isolated.out_avals
        )

    return walk.evaluate(jaxpr, args, rewrite_equation)
