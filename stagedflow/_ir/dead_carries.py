"""Dead code elimination for while-loop carries. Before 0.12 JAX leaves it to XLA, so a kernel would compute them."""

import functools
from collections.abc import Sequence

from jax.extend.core import Primitive

from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.tables import TABLES
from stagedflow._ir import dataflow, traits, walk
from stagedflow._ir.lists import filter_list, split_list
from stagedflow._ir.views import While

# It replaces `while_p` during pruning, so that lax's own rule tables are not modified.
_prunable_while_p = Primitive("while")
_prunable_while_p.multiple_results = True
_prunable_while_p.def_effectful_abstract_eval(While.primitive.abstract_eval)


def _prune_loop(is_used: Sequence[bool], eqn: Eqn) -> tuple[list[bool], Eqn | None]:
    def find_live_inputs(jaxpr: Jaxpr, live_outputs: bool | Sequence[bool]) -> list[list[bool]]:
        return split_list(jaxprs.prune(jaxpr, live_outputs, False)[1], len(jaxpr.invars) - len(is_used))

    if not any(is_used):
        return [False] * len(eqn.invars), None
    loop = While.of(eqn)
    cond_consts, cond_carry = find_live_inputs(loop.cond, True)
    roots = [a or b for a, b in zip(is_used, cond_carry, strict=True)]
    live = dataflow.solve_fixed_point(lambda live: find_live_inputs(loop.body, live)[1], roots)
    consts = find_live_inputs(loop.body, live)[0]
    cond, body = jaxprs.prune(loop.cond, True, cond_consts + live)[0], jaxprs.prune(loop.body, live, consts + live)[0]
    loop = While(
        cond,
        filter_list(loop.cond_consts, cond_consts),
        body,
        filter_list(loop.consts, consts),
        filter_list(loop.carry, live),
    )
    is_live = [*cond_consts, *consts, *live]
    return is_live, eqn.replace(
        invars=filter_list(eqn.invars, is_live), outvars=filter_list(eqn.outvars, live), params=loop.params
    )


TABLES["dce"][_prunable_while_p] = _prune_loop


def _replace_primitive(old: Primitive, new: Primitive, jaxpr: Jaxpr) -> Jaxpr:
    def replace_in_equation(eqn: Eqn) -> Eqn:
        if eqn.primitive is not _prunable_while_p and traits.get_name(eqn) not in ("while", "scan", "cond"):
            return eqn
        eqn = walk.map_subjaxprs(eqn, functools.partial(_replace_primitive, old, new))
        return eqn.replace(primitive=new) if eqn.primitive is old and not eqn.effects else eqn

    return walk.map_equations(jaxpr, replace_in_equation)


def eliminate_dead_carries(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr`, whose calls must have been inlined, without dead code."""
    if While.primitive in TABLES["dce"]:
        return jaxprs.prune(jaxpr)[0]
    pruned = jaxprs.prune(_replace_primitive(While.primitive, _prunable_while_p, jaxpr))[0]
    return _replace_primitive(_prunable_while_p, While.primitive, pruned)
