"""Loop-invariant code motion: compute once, before a loop, the values that are the same in every step."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Atom, Eqn, Jaxpr, Var
from stagedflow._cost.model import CostModel
from stagedflow._ir import array_sizes, dataflow, traits, values, walk
from stagedflow._ir.graph import get_def_use_graph
from stagedflow._ir.trait_table import Kind
from stagedflow._ir.views import Cond, Scan, While, as_arrays
from stagedflow._passes.context import Loop, PassContext, define_pass, get_memory_budget

NAME = "hoist_invariants"
# With the budgets of the other passes, this adds less than 16 MB to a loop's memory.
MAX_HOISTED_BYTES = 4 << 20
# Arithmetic hides the load of a value of up to this size.
_MAX_NEGLIGIBLE_BYTES = 4 << 10
_FUSIBLE_KINDS = {Kind.FREE, Kind.MOVE, Kind.READ, *array_sizes.ELEMENTWISE_KINDS}


def _can_hoist(eqn: Eqn, context: PassContext) -> bool:
    """Before autodiff, hoisting makes the backward pass sum a value's cotangents in its dtype before it transposes.

    So a low-precision dtype would lose the sum, and a custom rule that clips would clip the sum and not each step.
    """
    is_lowering = context.target is not None
    if not (traits.is_hoistable(eqn) and (is_lowering or not traits.has_custom_derivatives(eqn))):
        return False
    # XLA rounds a low-precision value only if it is stored, and both passes of a gradient pair must round identically.
    return (is_lowering and not context.is_rematerialized) or not any(
        map(traits.changes_precision, walk.collect_nested_eqns(eqn))
    )


def _estimate_evaluation_seconds(eqns: Sequence[Eqn], model: CostModel) -> float:
    """Estimate the time of `eqns` in a loop body, where XLA fuses them into their users if it can.

    XLA applies a cheap operation on a broadcast to the broadcast's operand, so that it has fewer elements.
    """
    # The axes along which a result is constant, because it is a broadcast.
    constant_axes: dict[Var, set[int]] = {}

    def is_constant_along(atom: Atom, axis: int) -> bool:
        shape = get_array_type(atom).shape
        return not shape or shape[axis] == 1 or (type(atom) is Var and axis in constant_axes.get(atom, ()))

    seconds = 0.0
    for eqn in eqns:
        name, kind, fraction = traits.get_name(eqn), traits.get_kind(eqn), 1.0
        if name == "broadcast_in_dim":
            mapped_axes = enumerate(eqn.params["broadcast_dimensions"])
            varying_axes = {axis for index, axis in mapped_axes if not is_constant_along(eqn.invars[0], index)}
            constant_axes[eqn.outvars[0]] = set(range(get_array_type(eqn.outvars[0]).ndim)) - varying_axes
        elif kind is Kind.CHEAP and isinstance(math.prod(shape := get_array_type(eqn.outvars[0]).shape), int):
            axes = {axis for axis in range(len(shape)) if all(is_constant_along(x, axis) for x in eqn.invars)}
            constant_axes[eqn.outvars[0]] = axes
            fraction /= max(math.prod(shape[axis] for axis in axes), 1)
        seconds += fraction * model.estimate_equation_seconds(eqn, with_overhead=kind not in _FUSIBLE_KINDS)
    return seconds


def _is_cheaper_to_load(body: Jaxpr, var: Var, defining_eqn: Eqn, model: CostModel, working_set_bytes: int) -> bool:
    """Whether a step loads `var` faster than it recomputes `var` from the loop's constants."""
    if traits.get_name(defining_eqn) in ("broadcast_in_dim", "iota"):
        return array_sizes.count_elements(var.aval) <= max(
            (array_sizes.count_elements(atom.aval) for atom in defining_eqn.invars), default=1
        )
    if (byte_count := array_sizes.count_bytes(var.aval)) <= _MAX_NEGLIGIBLE_BYTES:
        return True
    eqns = dataflow.slice_backward(body, [var])
    extra_bytes = byte_count - array_sizes.count_total_bytes(dataflow.find_free_variables(eqns))
    return model.estimate_load_seconds(extra_bytes, working_set_bytes) <= _estimate_evaluation_seconds(eqns, model)


def _is_foldable(body: Jaxpr, var: Var) -> bool:
    """Whether `var`, which depends only on literals, is scalar arithmetic. Hoisting would hide its constant value."""
    eqns = dataflow.slice_backward(body, [var])
    return all(
        traits.get_kind(eqn) in (Kind.FREE, Kind.CHEAP) and array_sizes.count_total_elements(eqn.outvars) == 1
        for eqn in eqns
    )


def _select_invariants(loop: Loop, context: PassContext) -> list[Var]:
    """Return the invariants to store. If one is too large, or too cheap to recompute, its operands are candidates."""
    body, graph = loop.body, get_def_use_graph(loop.body)
    consts = body.invars[: len(loop.consts)]
    invariant_eqns = set(dataflow.find_computable_eqns(body, consts, lambda eqn: _can_hoist(eqn, context)))
    const_dependents = dataflow.find_dependents(body, consts)
    variant_eqns = [eqn for eqn in body.eqns if eqn not in invariant_eqns]
    worklist = sorted(
        dataflow.find_free_variables(variant_eqns, body.outvars), key=lambda var: -array_sizes.count_bytes(var.aval)
    )
    remaining_bytes, visited, selected = get_memory_budget(loop, MAX_HOISTED_BYTES), set(), []
    # What a step loads if every candidate that fits the budget is hoisted.
    working_set_bytes = sum(
        byte_count
        for var in worklist
        if (byte_count := array_sizes.count_bytes(var.aval)) <= remaining_bytes or graph.get_defining_eqn(var) is None
    )
    if context.is_rematerialized:  # both passes of a gradient pair must decide alike, whatever else they load
        working_set_bytes = MAX_HOISTED_BYTES
    while worklist:
        var = worklist.pop()
        if var in visited or (defining_eqn := graph.get_defining_eqn(var)) is None:
            continue
        visited.add(var)
        if var not in const_dependents and _is_foldable(body, var):
            continue
        fits = array_sizes.count_bytes(var.aval) <= remaining_bytes
        if fits and _is_cheaper_to_load(body, var, defining_eqn, context.cost_model, working_set_bytes):
            selected.append(var)
            remaining_bytes -= array_sizes.count_bytes(var.aval)
        else:
            worklist += dataflow.filter_variables(defining_eqn.invars)
    return selected


@define_pass(NAME)
def hoist_invariants(loop: Loop, context: PassContext) -> Loop | None:
    """Before autodiff this is only for scans: a loop with a trip count of zero must leave no NaN in the gradient."""
    if isinstance(loop, Scan) and not (isinstance(loop.length, int) and loop.length > 1):
        return context.report_missed(NAME, "the loop may have fewer than two steps")
    body, model = loop.body, context.cost_model
    consts = dict(zip(loop.inputs[0], as_arrays(loop.consts), strict=True))
    if not (hoisted_vars := _select_invariants(loop, context)):
        return context.report_missed(
            NAME, "no loop-invariant value is both hoistable and cheaper to load than to recompute"
        )

    def compute_invariants() -> list[Array]:
        return dataflow.evaluate_slice(body, consts, hoisted_vars)

    def create_zeros() -> list[Array]:
        return [values.zeros(var.aval) for var in hoisted_vars]

    eqns = dataflow.slice_backward(body, hoisted_vars)
    # A predicate that differs between batch elements would make each of them compute what they all share.
    is_expensive = not context.is_batch_element and _estimate_evaluation_seconds(eqns, model) > model.loop_step_seconds
    if isinstance(loop, While) and is_expensive:
        # Guard expensive hoisted operations with the predicate, because the trip count may be zero.
        if not traits.is_hoistable(loop.cond):
            return context.report_missed(
                NAME, "the trip count may be zero, and the condition cannot be evaluated twice"
            )
        predicate = jnp.any(loop.proceed(*as_arrays(loop.carry)))
        hoisted_values = Cond.trace(predicate, [create_zeros, compute_invariants]).bind()
    else:
        hoisted_values = compute_invariants()
    context.report_applied(NAME, f"{len(hoisted_vars)} values")

    def run_step(jaxpr: Jaxpr, *args: Array) -> list[Array]:
        environment = dict(zip([*jaxpr.invars, *hoisted_vars], [*args, *hoisted_values], strict=True))
        return dataflow.evaluate_slice(jaxpr, environment, jaxpr.outvars, effects=True)

    return loop.map_body(run_step)
