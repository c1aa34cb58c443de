"""Excluding the dead computations of a loop's last step from its gradient.

An unused final carry gets a cotangent of zero, and zero times an infinite derivative is NaN. So in the last step, the
operations that feed only unused results get a gradient barrier on their inputs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from stagedflow._compat import jaxprs, proxies
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Eqn, Jaxpr, Var
from stagedflow._ir import dataflow, inlining, traits, values, walk
from stagedflow._ir.lists import filter_list
from stagedflow._ir.options import DEFAULTS
from stagedflow._ir.trait_table import Kind
from stagedflow._ir.views import Scan

_ZERO_PRESERVING_PRIMITIVES = {
    *("add", "add_any", "sub", "neg", "select_n", "convert_element_type", "reduce_sum", "cumsum"),
    *("dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scatter-add", "max", "min"),
}


class GradientBarrier(NamedTuple):
    """The inputs of an equation that get no cotangent. If it `zeroes_values`, they and its results become zeros."""

    input_mask: Sequence[bool]
    zeroes_values: bool = False


def _preserves_zeros(eqn: Eqn) -> bool:
    """Whether the transpose of `eqn` maps zero cotangents to zero cotangents."""
    name, is_data_movement = traits.get_name(eqn), traits.get_kind(eqn) in (Kind.FREE, Kind.MOVE)
    is_literal_multiply = name == "mul" and any(type(atom) is not Var for atom in eqn.invars)
    return is_data_movement or name in _ZERO_PRESERVING_PRIMITIVES or is_literal_multiply


def plan_barriers(
    body: Jaxpr, used_outputs: Sequence[bool], differentiated: Sequence[Var], consts: Sequence[Var]
) -> dict[Eqn, GradientBarrier]:
    """Return the barriers for the last step. No value changes, except in and after a dot with one of `consts`."""
    live_eqns = set(dataflow.slice_backward(body, filter_list(body.outvars, used_outputs), effects=True))
    active = {var for var in dataflow.find_dependents(body, differentiated) if values.is_inexact(var.aval)}
    weights = {
        *consts,
        *(v for eqn in dataflow.find_computable_eqns(body, consts, _preserves_zeros) for v in eqn.outvars),
    }
    barriers, guarded = {}, set()
    for eqn in body.eqns:
        unguarded_mask = [dataflow.contains_atom(v, active) and v not in guarded for v in eqn.invars]
        if eqn in live_eqns or active.isdisjoint(eqn.outvars) or (_preserves_zeros(eqn) and any(unguarded_mask)):
            continue
        guarded.update(eqn.outvars)
        weight_mask = [dataflow.contains_atom(v, weights) for v in eqn.invars]
        if consts and traits.get_name(eqn) == "dot_general" and sum(weight_mask) == 1:
            # The gradient of the weights stays an unmasked dot, which a pass can move out of the loop.
            barriers[eqn] = GradientBarrier([not is_weight for is_weight in weight_mask], zeroes_values=True)
        elif any(unguarded_mask):
            barriers[eqn] = GradientBarrier(unguarded_mask)
    return barriers


def run_with_barriers(body: Jaxpr, barriers: dict[Eqn, GradientBarrier], is_last: Array, *args: Array) -> list[Array]:
    def zero_if_last(x: Array) -> Array:
        return values.cast_like(jnp.where(is_last, values.zeros_like(x), x), typeof(x))

    def stop_gradient_if_last(x: Array) -> Array:
        return values.cast_like(jnp.where(is_last, values.stop_gradient_linear(x), x), typeof(x))

    def rewrite_eqn(eqn: Eqn, inputs: list[Array]) -> list[Array] | None:
        if (barrier := barriers.get(eqn)) is None:
            return None
        guard_input = zero_if_last if barrier.zeroes_values else stop_gradient_if_last
        inputs = [guard_input(x) if flag else x for x, flag in zip(inputs, barrier.input_mask, strict=True)]
        results = jaxprs.run_eqn(eqn, inputs)
        return list(map(zero_if_last, results)) if barrier.zeroes_values else results

    return walk.evaluate(body, args, rewrite_eqn)


def inline_calls(body: Jaxpr) -> Jaxpr:
    """Inline the calls that would hide which operations feed which results."""
    is_remat = lambda eqn: traits.get_name(eqn) == "remat2" and eqn.params.get("differentiated")
    is_step = lambda eqn: traits.get_name(eqn) == "region" and eqn.params.get("options", DEFAULTS).is_whole_step
    remats = list(filter(is_remat, body.eqns))
    calls = {eqn for eqn in body.eqns if traits.get_name(eqn) == "jit" or is_step(eqn) or remats == [eqn]}
    if not calls:
        return body

    def rewrite_eqn(eqn: Eqn, inputs: list[Array]) -> list[Array] | None:
        if eqn not in calls:
            return None
        callee = inlining.get_inlinable_body(eqn.replace(primitive=proxies.unwrap_primitive(eqn.primitive)))
        return jaxprs.run(inline_calls(callee), *inputs) if callee else None

    return walk.rewrite_jaxpr(body, rewrite_eqn)


def guard_linear_scan(loop: Scan, linear_mask: Sequence[bool], used_outputs: Sequence[bool]) -> Scan | None:
    """Add the barriers to `loop`, which is about to be transposed. Returns None if it needs none."""
    carries = zip(loop.outputs[0], used_outputs[: len(loop.carry)], strict=True)
    if all(is_used or not values.is_inexact(atom.aval) for atom, is_used in carries):
        return None
    body = inline_calls(loop.body)
    barriers = plan_barriers(body, used_outputs, filter_list(body.invars, linear_mask), body.invars[: len(loop.consts)])
    if not barriers:
        return None
    is_last = jnp.arange(loop.length) == (0 if loop.reverse else loop.length - 1)
    step = lambda *args: run_with_barriers(body, barriers, args[-1], *args[:-1])
    guarded = jaxprs.trace_closed(step, [*body.in_avals, typeof(np.True_)], body.debug_info.with_unknown_names())
    return loop.replace(body=guarded, xs=[*loop.xs, is_last])
