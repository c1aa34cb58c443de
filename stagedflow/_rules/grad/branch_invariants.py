"""Saving the loop-invariant residuals of a branch once for a scan's gradient, instead of once for each step.

They cannot be hoisted out of the branch, whose predicate may be what keeps their derivative finite. So the backward
pass rematerializes the branch from its operands, and JAX saves those that are the scan's constants only once.
"""

from collections.abc import Sequence

import jax
from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Eqn, Jaxpr, Var
from stagedflow._compat.version import JAX
from stagedflow._cost.model import get_cost_model
from stagedflow._ir import array_sizes, dataflow, traits, values, walk
from stagedflow._ir.lists import filter_list
from stagedflow._ir.views import Scan

# Rematerialization must save this many bytes of residuals, and take at most this long for each saved element.
MIN_SAVED_BYTES, MAX_SECONDS_PER_ELEMENT = 1 << 20, 1.7e-9


def _find_invariant_residuals(body: Jaxpr, invariant_mask: Sequence[bool], in_branch: bool = False) -> list[Var]:
    """Return the loop-invariant floats that the branches in `body` combine with a loop-variant value."""
    sources = filter_list(body.invars, invariant_mask)
    computed = dataflow.collect_results(dataflow.find_computable_eqns(body, sources, lambda _: True))
    invariants, residuals = {*sources, *computed}, []
    for eqn in body.eqns:
        operand_mask = [type(atom) is not Var or atom in invariants for atom in eqn.invars]
        is_cond = traits.get_name(eqn) == "cond"
        if is_cond or traits.is_call(eqn):
            for inner in traits.get_subjaxprs(eqn):
                residuals += _find_invariant_residuals(inner, operand_mask[is_cond:], in_branch or is_cond)
        elif in_branch and not all(operand_mask):
            # From 0.12 on, JAX does not copy the operands of a branch.
            copied = computed if JAX >= (0, 12) else invariants
            residuals += [var for var in dataflow.filter_variables(eqn.invars) if var in copied]
    return [var for var in dict.fromkeys(residuals) if values.is_inexact(var.aval)]


def _is_profitable(loop: Scan, eqn: Eqn) -> bool:
    consts, callee = loop.inputs[0], traits.get_callee(eqn)
    if callee is None or not traits.is_hoistable(eqn) or traits.has_custom_derivatives(eqn):
        return False
    invariant_mask = [type(atom) is not Var or atom in consts for atom in eqn.invars]
    residuals = _find_invariant_residuals(callee, invariant_mask)
    saved_bytes = array_sizes.count_total_bytes(residuals) - array_sizes.count_total_bytes(
        filter_list(eqn.invars, invariant_mask, False)
    )
    if saved_bytes * loop.length < MIN_SAVED_BYTES:
        return False
    return get_cost_model(None).estimate_equation_seconds(
        eqn
    ) <= MAX_SECONDS_PER_ELEMENT * array_sizes.count_total_elements(residuals)


def rematerialize_branches(loop: Scan) -> Scan:
    selected = {eqn for eqn in loop.body.eqns if isinstance(loop.length, int) and _is_profitable(loop, eqn)}

    def rewrite_eqn(eqn: Eqn, inputs: list[Array]) -> list[Array] | None:
        if eqn not in selected:
            return None
        return jax.checkpoint(lambda *args: jaxprs.run_eqn(eqn, args), prevent_cse=False)(*inputs)

    return loop.replace(body=walk.rewrite_jaxpr(loop.body, rewrite_eqn)) if selected else loop
