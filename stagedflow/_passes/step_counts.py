"""Results of a batched while loop that all batch elements share because they count its steps.

Equinox's loops run until the slowest batch element terminates, so their step count is unbatched. In a kernel each batch
element terminates independently.
"""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np
from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import get_array_type, typeof
from stagedflow._compat.jaxprs import Eqn, Literal, Var
from stagedflow._ir import dataflow, traits, walk
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.graph import get_def_use_graph
from stagedflow._ir.views import While, view


def _find_unbatched_results(program: BatchedProgram) -> set[Var]:
    results = zip(program.jaxpr.outvars, program.results, strict=True)
    return {y for y, axes in results if type(y) is Var and set(axes) == {None}}


def _is_counter(loop: While, index: int) -> bool:
    """Whether carry `index` is an integer that each step increments by 1."""
    carry, update = loop.inputs[1][index], get_def_use_graph(loop.body).get_defining_eqn(loop.body.outvars[index])
    if update is None or traits.get_name(update) != "add":
        return False
    if get_array_type(carry).shape or get_array_type(carry).dtype.kind != "i":
        return False
    return update.invars[0] is carry and isinstance(update.invars[1], Literal) and update.invars[1].val == 1


def find_unbatched_counters(program: BatchedProgram) -> list[bool]:
    """Return which results are unbatched step counters. Each is the maximum of the batch elements' own counters."""
    loops = [(eqn, loop) for eqn in program.jaxpr.eqns if isinstance(loop := view(eqn), While)]
    counters = {y for eqn, loop in loops for i, y in enumerate(eqn.outvars) if _is_counter(loop, i)}
    batched = (x for x, axes in zip(program.jaxpr.invars, program.operands, strict=True) if set(axes) - {None})
    unbatched_counters = counters & _find_unbatched_results(program) & dataflow.find_dependents(program.jaxpr, batched)
    return [dataflow.contains_atom(y, unbatched_counters) for y in program.jaxpr.outvars]


def pad_to_longest(program: BatchedProgram) -> tuple[BatchedProgram, BatchedProgram] | None:
    """Return a program that counts each batch element's steps, and one whose last operand is the maximum count.

    The forward pass of Equinox's gradient shares its step count, and so the indices of its checkpoints, with the
    backward pass. So every batch element must take as many steps as the slowest, masked as Equinox wrote it.
    """
    jaxpr, vmap_count, unbatched = program.jaxpr, len(program.vmaps), _find_unbatched_results(program)
    # lax keeps a result of a loop unbatched only if its predicate is.
    loops = [eqn for eqn in jaxpr.eqns if isinstance(view(eqn), While) and not unbatched.isdisjoint(eqn.outvars)]
    if len(loops) != 1:
        return None

    def run(args: Sequence[Array], limit: Array | None) -> list[Array]:
        counts = []

        def run_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
            if eqn is not loops[0]:
                return None
            loop = While.of(eqn, inputs)
            proceed = lambda step_index, *carry: loop.proceed(*carry) if limit is None else step_index < limit
            step = lambda step_index, *carry: [step_index + 1, *loop.step(*carry)]
            count, *carry = While.trace(proceed, step, [cast(Array, np.int32(0)), *loop.carry]).bind()
            counts.append(count)
            return carry

        results = walk.evaluate(jaxpr, args, run_equation)
        return counts if limit is None else results

    counting_jaxpr = jaxprs.prune(jaxprs.trace_closed(lambda *xs: run(xs, None), jaxpr.in_avals))[0]
    padded_jaxpr = jaxprs.trace_closed(lambda *xs: run(xs[:-1], xs[-1]), [*jaxpr.in_avals, typeof(np.int32(0))])
    return (
        dataclasses.replace(program, jaxpr=counting_jaxpr, results=[(0,) * vmap_count]),
        dataclasses.replace(program, jaxpr=padded_jaxpr, operands=[*program.operands, (None,) * vmap_count]),
    )
