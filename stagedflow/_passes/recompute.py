"""Have the gradient of a scan rematerialize the residuals that are cheaper to compute than to store.

It runs before autodiff, when the platform is not known. On every platform a few instructions cost less than storing an
element to memory and loading it again. Where the default device is an accelerator, the launches count too.
"""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from stagedflow._compat import jaxprs, primitives
from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Aval, Eqn, Jaxpr, Primitive, Var
from stagedflow._cost.cuda import CudaCostModel
from stagedflow._ir import array_sizes, dataflow, inlining, traits, values, walk
from stagedflow._ir.lists import filter_list
from stagedflow._ir.trait_table import TABLE, UNKNOWN, Kind
from stagedflow._ir.views import Scan
from stagedflow._passes.context import PassContext, define_pass

NAME = "recompute"
# Residuals are rematerialized if they take this many bytes, and this many times more than what is then saved.
_MIN_RESIDUAL_BYTES, _MIN_RESIDUAL_RATIO = 1 << 18, 1.5
# The largest fraction of a step's time that loop-invariant operations may take, since they are repeated too.
_MAX_INVARIANT_FRACTION = 1 / 4
# XLA initializes, stores and loads a residual, and a kernel computes it several times as fast as XLA does.
_ACCESS_COST_FACTOR = 12
# Saving this much of an accelerator's memory is worth a launch in each step.
_MIN_ACCELERATOR_BYTES = 256 << 20
_REMATERIALIZED_KINDS = (Kind.FREE, Kind.MOVE, Kind.CHEAP, Kind.MODERATE)
_LINEAR = ("add", "add_any", "sub", "neg", "convert_element_type", "real", "imag", "conj", "complex")
# These are saved: a rematerialized value may round differently, and then no longer equal its own maximum.
_DISCONTINUOUS = ("floor", "ceil", "round", "sign", "eq", "ne", "lt", "le", "gt", "ge", "eq_to", "le_to", "lt_to")
# The derivatives of these compare each element.
_PIECEWISE = ("max", "min", "abs", "clamp", "reduce_max", "reduce_min")


def _is_saved(primitive: Primitive, *avals: Aval, **params: tuple[int, ...]) -> bool:
    """Save what is expensive to compute, and a small slice, whose operand then need not be saved."""
    name = primitives.get_jax_name(primitive) or ""
    if name == "slice":
        bounds = zip(params["start_indices"], params["limit_indices"], strict=True)
        return 8 * math.prod(stop - start for start, stop in bounds) < array_sizes.count_elements(avals[0])
    if name in _DISCONTINUOUS:
        return any(map(values.is_inexact, avals))
    return name not in ("jit", "custom_jvp_call") and TABLE.get(name, UNKNOWN).kind not in _REMATERIALIZED_KINDS


def _filter_inexact(variables: Iterable[Var]) -> set[Var]:
    return {var for var in variables if values.is_inexact(var.aval)}


def _find_residuals(eqn: Eqn, active_vars: Container[Var]) -> tuple[list[Var], int]:
    """Return the variables that the derivative of `eqn` reads, and the bytes that lax derives from them and saves."""
    name, kind = traits.get_name(eqn), traits.get_kind(eqn)
    is_active = [dataflow.contains_atom(atom, active_vars) for atom in eqn.invars]
    if not any(y in active_vars for y in eqn.outvars) or name in _LINEAR or name in _DISCONTINUOUS:
        return [], 0
    if name in ("mul", "dot_general"):
        return dataflow.filter_variables(filter_list(eqn.invars, is_active[::-1])), 0
    if name == "div":
        return dataflow.filter_variables(eqn.invars[not is_active[1] :]), 0
    if name == "select_n":
        return dataflow.filter_variables(eqn.invars[:1]), 0
    if name in ("exp", "tanh", "logistic"):
        return list(eqn.outvars), array_sizes.count_total_bytes(eqn.outvars) * (name != "exp")
    if kind in array_sizes.ELEMENTWISE_KINDS or name in _PIECEWISE:
        return [], max(array_sizes.count_bytes(atom.aval) for atom in eqn.invars)
    return [], 0


class _Estimate(NamedTuple):
    """For one step: the residual bytes without this pass and with it, and the equations that it repeats."""

    original_bytes: float
    new_bytes: int
    repeated_eqns: list[Eqn]


def _estimate_residuals(loop: Scan, unperturbed_ids: Container[int]) -> _Estimate:
    body, (_, carry, xs) = loop.body, loop.inputs
    perturbed = [var for var, x in zip(body.invars, loop.args, strict=True) if id(x) not in unperturbed_ids]
    active_vars = _filter_inexact(dataflow.find_dependents(body, _filter_inexact([*perturbed, *carry])))
    variant_vars = dataflow.find_dependents(body, [*carry, *xs]) - set(xs)
    original_vars, needed_vars, derived_bytes, mask_bytes = set[Var](), set[Var](), 0, 0
    saved_vars, repeated_eqns = list[Var](), list[Eqn]()
    for eqn in (eqn for eqn in reversed(body.eqns) if not variant_vars.isdisjoint(eqn.outvars)):
        residuals, byte_count = _find_residuals(eqn, active_vars)
        original_vars.update(residuals)
        needed_vars.update(residuals or dataflow.filter_variables(eqn.invars if byte_count else []))
        derived_bytes += byte_count
        if byte_count and traits.get_name(eqn) in _PIECEWISE:
            mask_bytes += max(array_sizes.count_elements(atom.aval) for atom in eqn.invars)
        if needed_vars.isdisjoint(eqn.outvars):
            continue
        if _is_saved(eqn.primitive, *(atom.aval for atom in eqn.invars), **eqn.params):
            saved_vars += eqn.outvars
        else:
            needed_vars.update(dataflow.filter_variables(eqn.invars))
            repeated_eqns.append(eqn)
    original_bytes = array_sizes.count_total_bytes(original_vars & variant_vars) + derived_bytes
    new_bytes = array_sizes.count_total_bytes([*saved_vars, *needed_vars.intersection(carry)]) + mask_bytes
    return _Estimate(original_bytes, new_bytes, repeated_eqns)


def _find_unsupported_reason(body: Jaxpr) -> str | None:
    eqns = list(walk.walk(body))
    if any(traits.get_name(eqn) == "remat2" for eqn in eqns):
        return "the body has a checkpoint of its own"
    if any(traits.get_kind(eqn) is Kind.CONTROL for eqn in eqns):
        return "the body has control flow"
    if not (traits.is_hoistable(body) and all(map(traits.is_rewritable, eqns))) or traits.has_custom_derivatives(body):
        return "the body has an effect, a placement, a low-precision dtype, a custom rule or an unknown operation"
    if any(
        jax.dtypes.issubdtype(get_array_type(var).dtype, np.complexfloating) for var in dataflow.collect_results(eqns)
    ):
        return "the body has complex values, which `jax.checkpoint` cannot save"
    return None


def _outweighs_launch(saved_bytes: float, step_count: int) -> bool:
    model = CudaCostModel()
    saves_time = model.estimate_load_seconds(2 * saved_bytes) >= model.dispatch_seconds
    return saves_time or saved_bytes * step_count >= _MIN_ACCELERATOR_BYTES


@define_pass(NAME)
def rematerialize_residuals(loop: Scan, context: PassContext) -> Scan | None:
    if not isinstance(loop.length, int):
        return context.report_missed(NAME, "the trip count is symbolic")
    if (reason := _find_unsupported_reason(loop.body)) is not None:
        return context.report_missed(NAME, reason)
    flat_body = jaxprs.trace_closed(lambda *args: inlining.run_inlined(loop.body, *args), loop.body.in_avals)
    variant_vars, model = dataflow.find_dependents(flat_body, flat_body.invars[len(loop.consts) :]), context.cost_model
    invariant_seconds = model.estimate_equations_seconds(
        e for e in flat_body.eqns if variant_vars.isdisjoint(e.outvars)
    )
    if invariant_seconds > _MAX_INVARIANT_FRACTION * model.estimate_jaxpr_seconds(flat_body):
        return context.report_missed(NAME, "invariants that are too large to hoist would be recomputed too")
    original_bytes, new_bytes, repeated_eqns = _estimate_residuals(
        loop.replace(body=flat_body), context.unperturbed_ids
    )
    if original_bytes * loop.length < _MIN_RESIDUAL_BYTES or original_bytes < _MIN_RESIDUAL_RATIO * new_bytes:
        return context.report_missed(NAME, "the residuals would shrink too little")
    saved_seconds = model.estimate_load_seconds(original_bytes - new_bytes, original_bytes * loop.length)
    if model.estimate_equations_seconds(repeated_eqns) > _ACCESS_COST_FACTOR * saved_seconds:
        return context.report_missed(NAME, "the residuals are cheaper to store than to compute again")
    if jax.default_backend() != "cpu" and not _outweighs_launch(original_bytes - new_bytes, loop.length):
        return context.report_missed(NAME, "on an accelerator, it would add launches to each step of the backward pass")
    context.report_applied(NAME, f"about {new_bytes} bytes per step instead of {original_bytes}")

    def run_step(body: Jaxpr, *args: Array) -> list[Array]:
        return jax.checkpoint(lambda *xs: jaxprs.run(body, *xs), policy=_is_saved, prevent_cse=False)(*args)

    return loop.map_body(run_step)
