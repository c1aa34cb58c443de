"""Removing the effects of a jaxpr, so that a gradient can rematerialize it."""

from collections.abc import Sequence
from functools import partial

from jax import Array
from jax.ad_checkpoint import checkpoint_name

from stagedflow._compat import jaxprs, primitives
from stagedflow._compat.effects import get_external_effects
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.tracebacks import get_source_line
from stagedflow._ir import inlining, traits, values, walk
from stagedflow._ir.options import DEFAULTS
from stagedflow._ir.region import region_p, run_in_region
from stagedflow._ir.views import view

_PLACEHOLDER_PREFIX = "the result of an effect: "


def _strip_eqn(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
    if not get_external_effects(eqn):
        return None
    if (operation := view(eqn, inputs)) is not None:
        return operation.map_bodies(run_without_effects).bind()
    if eqn.primitive is region_p:
        options = eqn.params.get("options", DEFAULTS)
        return run_in_region(lambda: run_without_effects(eqn.params["call_jaxpr"], *inputs), options=options)
    if bodies := traits.get_subjaxprs(eqn):
        return run_without_effects(inlining.get_inlinable_body(eqn) or bodies[0], *inputs)
    name = f"{_PLACEHOLDER_PREFIX}{eqn.primitive.name} at {get_source_line(eqn)}"
    return [checkpoint_name(values.zeros(var.aval), name) for var in eqn.outvars]


def run_without_effects(jaxpr: Jaxpr, *args: Array) -> list[Array]:
    """Evaluate `jaxpr` without its callbacks and checks. Their results become named placeholders."""
    return walk.evaluate(jaxpr, args, _strip_eqn)


def strip_effects(jaxpr: Jaxpr) -> Jaxpr:
    return (
        jaxprs.trace_closed(partial(run_without_effects, jaxpr), jaxpr.in_avals)
        if get_external_effects(jaxpr)
        else jaxpr
    )


def check_rematerializable(*pruned: Jaxpr) -> None:
    """Raise if a placeholder remains in one of `pruned`, which have no dead code."""
    named_eqns = (eqn for jaxpr in pruned for eqn in walk.walk(jaxpr) if traits.get_name(eqn) == "name")
    for name in map(primitives.get_checkpoint_name, named_eqns):
        if name.startswith(_PLACEHOLDER_PREFIX):
            raise NotImplementedError(
                f"The derivative of this loop rematerializes its steps, but they need {name}, which must not happen "
                "twice. Use `jax.pure_callback` if it is pure, or a `scan` without `checkpoints`, which stores every "
                "step."
            )
