"""A canonical order for a jaxpr's equations that is independent of dict iteration order.

Without it, hosts that built a dict in different orders would run collectives in different orders and deadlock.
"""

from collections.abc import Sequence

from jax import Array

from stagedflow._compat.effects import get_side_effects
from stagedflow._compat.jaxprs import Eqn, Jaxpr, Var, replace_fields
from stagedflow.tree._structure import DICT_TYPES, Node


def has_multi_key_dict(node: Node | int) -> bool:
    """Return whether the tree contains a dict with more than one key."""
    if isinstance(node, int):
        return False
    return (node.type in DICT_TYPES and len(node.keys) > 1) or any(map(has_multi_key_dict, node.children))


def canonicalize_order(jaxpr: Jaxpr, consts: Sequence[Array]) -> tuple[Jaxpr, list[Array]]:
    """Sort equations and constants depth-first from the effects, then the outputs, then dead code."""
    producers = {v: eqn for eqn in jaxpr.eqns for v in eqn.outvars}
    roots = [eqn for eqn in jaxpr.eqns if eqn.effects and get_side_effects(eqn)]
    roots += [producers[v] for v in jaxpr.outvars if type(v) is Var and v in producers]
    ordered = _sort_depth_first([*roots, *jaxpr.eqns], producers)
    values = dict(zip(jaxpr.invars[: len(consts)], consts, strict=True))
    constvars = list(values)
    if len(consts) > 1:
        uses = [*(v for eqn in ordered for v in eqn.invars), *jaxpr.outvars, *values]
        constvars = list(dict.fromkeys(v for v in uses if type(v) is Var and v in values))
    if ordered != jaxpr.eqns or constvars != list(values):
        jaxpr = replace_fields(jaxpr, invars=[*constvars, *jaxpr.invars[len(consts) :]], eqns=ordered)
    return jaxpr, [values[v] for v in constvars]


def _sort_depth_first(roots: Sequence[Eqn], producers: dict[Var, Eqn]) -> list[Eqn]:
    ordered: dict[Eqn, None] = {}
    for root in roots:
        if root in ordered:
            continue
        pending = [(root, iter(root.invars))]
        while pending:
            for v in pending[-1][1]:
                if type(v) is Var and (producer := producers.get(v)) is not None and producer not in ordered:
                    pending.append((producer, iter(producer.invars)))
                    break
            else:
                ordered[pending.pop()[0]] = None
    return list(ordered)
