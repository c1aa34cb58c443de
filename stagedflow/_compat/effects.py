"""Queries about the effects of a jaxpr or an equation."""

from collections.abc import Hashable

from jax._src.callback import IOEffect, OrderedIOEffect
from jax._src.core import InternalMutableArrayEffect, NamedAxisEffect
from jax._src.state.types import ReadEffect, RefEffect
from jax.experimental.hijax import control_flow_allowed_effects
from jax.extend.core import Effect, subjaxprs

from stagedflow._compat.jaxprs import Eqn, Jaxpr


def get_side_effects(owner: Jaxpr | Eqn) -> list[Effect]:
    """Return the effects of `owner`, except those that only record the axis names of collectives."""
    return [effect for effect in owner.effects if not isinstance(effect, NamedAxisEffect)]


def get_external_effects(owner: Jaxpr | Eqn) -> list[Effect]:
    """Return the side effects that are not on Refs."""
    ref_effect_types = RefEffect | InternalMutableArrayEffect
    return [effect for effect in get_side_effects(owner) if not isinstance(effect, ref_effect_types)]


def get_used_axis_names(owner: Jaxpr | Eqn) -> set[Hashable]:
    return {effect.name for effect in owner.effects if isinstance(effect, NamedAxisEffect)}


def writes_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, RefEffect) and not isinstance(effect, ReadEffect) for effect in jaxpr.effects)


def has_refs_or_io(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` has an effect that lax's vmap rules do not support."""
    return any(isinstance(e, RefEffect | IOEffect | OrderedIOEffect) for e in jaxpr.effects)


def has_cond_with_refs(jaxpr: Jaxpr) -> bool:
    """Whether a `cond` at any depth uses a Ref from outside it."""
    is_stateful = lambda eqn: eqn.primitive.name == "cond" and any(isinstance(e, RefEffect) for e in eqn.effects)
    return any(map(is_stateful, jaxpr.eqns)) or any(map(has_cond_with_refs, subjaxprs(jaxpr)))


def get_disallowed_effects(jaxpr: Jaxpr) -> list[Effect]:
    return control_flow_allowed_effects.filter_not_in(jaxpr.effects)


def allow_effect(effect_type: type) -> None:
    """Allow an effect inside control flow.

    Args:
        effect_type: The class of the effect.
    """
    control_flow_allowed_effects.add_type(effect_type)
