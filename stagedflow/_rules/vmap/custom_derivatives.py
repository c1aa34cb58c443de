"""Analysis of the custom derivative rules in a body. They are not part of its jaxpr, so they are traced on demand."""

import enum
import functools
from collections.abc import Iterable, Iterator

import jax
from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import typeof
from stagedflow._compat.effects import get_external_effects
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.runtime import weak_cache
from stagedflow._ir import traits, values, walk
from stagedflow._ir.lists import filter_list, merge_lists
from stagedflow._rules.vmap import batch_elements


class Hazard(enum.IntEnum):
    """How a custom derivative rule restricts the strategies, in increasing order of severity."""

    NONE = 0
    PINNED = 1  # batch elements cannot be reordered
    UNSAFE = 2  # it has a while loop or a pure callback, or could not be traced
    EFFECTS = 3
    CROSS_ELEMENT = 4


def _find_custom_calls(body: Jaxpr) -> Iterator[Eqn]:
    """Yield the outermost equations with a custom derivative rule that is not one of JAX's own."""
    for eqn in filter(traits.has_custom_derivatives, body.eqns):
        if traits.get_name(eqn) in ("custom_jvp_call", "custom_vjp_call"):
            yield eqn
        else:
            yield from (call for inner in traits.get_subjaxprs(eqn) for call in _find_custom_calls(inner))


def has_custom_vjp(eqn: Eqn) -> bool:
    """Unlike the transpose of a JVP rule, a VJP rule may map a zero cotangent to any value."""
    return any(traits.get_name(inner) == "custom_vjp_call" for inner in walk.collect_nested_eqns(eqn))


def _trace_derivative(call: Eqn) -> Jaxpr | None:
    """Trace the rule of `call` in reverse mode, or else in forward mode. Return None if both raise."""
    avals = [atom.aval for atom in call.invars]
    is_float = [i >= call.params.get("num_consts", 0) and values.is_inexact(aval) for i, aval in enumerate(avals)]

    def differentiate_call(is_reverse: bool, *args: Array) -> list[Array]:
        def run_call(*floats: Array) -> list[Array]:
            outputs = jaxprs.run_eqn(call, merge_lists(is_float, floats, filter_list(args, is_float, False)))
            return [y for y in outputs if values.is_inexact(typeof(y))]

        primals = filter_list(args, is_float)
        if not is_reverse:
            return jax.tree.leaves(jax.jvp(run_call, primals, primals))
        outputs, pullback = jax.vjp(run_call, *primals)
        return [*outputs, *pullback(outputs)]

    for is_reverse in (True, False):
        try:
            return jaxprs.trace_flat(functools.partial(differentiate_call, is_reverse), avals)[0]
        except Exception:  # a rule may raise any exception to forbid a mode that the program does not use
            continue
    return None


def _classify_call(call: Eqn) -> Hazard:
    if (derivative := _trace_derivative(call)) is None:
        return Hazard.UNSAFE
    if not batch_elements.are_independent(derivative):
        return Hazard.CROSS_ELEMENT
    if get_external_effects(derivative):
        return Hazard.EFFECTS
    if not traits.is_speculatable(derivative):
        return Hazard.UNSAFE
    return Hazard.NONE if traits.can_reorder_batch(derivative) else Hazard.PINNED


@weak_cache
def _classify_body(body: Jaxpr) -> Hazard:
    return max(map(_classify_call, _find_custom_calls(body)), default=Hazard.NONE)


def find_max_hazard(bodies: Iterable[Jaxpr]) -> Hazard:
    return max(map(_classify_body, bodies))
