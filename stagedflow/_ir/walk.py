"""Recursive traversal of a jaxpr, and evaluation with some equations replaced."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from jax import Array

from stagedflow._compat import jaxprs, markers
from stagedflow._compat.jaxprs import JAXPR_TYPES, Atom, Eqn, Jaxpr, Literal, Value, Var
from stagedflow._compat.parameters import has_known_parameters
from stagedflow._compat.proxies import ProxyPrimitive
from stagedflow._ir import traits
from stagedflow._ir.options import Options

# The results of an equation, given its inputs, or None to leave it unchanged.
Replacement = Callable[[Eqn, list[Array]], Sequence[Array] | None]


def walk(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """Yield every equation of a jaxpr and of its nested jaxprs, in preorder.

    Args:
        jaxpr: The jaxpr.
    """
    for eqn in jaxpr.eqns:
        yield eqn
        for body in traits.get_subjaxprs(eqn):
            yield from walk(body)


def collect_nested_eqns(eqn: Eqn) -> list[Eqn]:
    """Return `eqn` and every equation nested in it."""
    return [eqn, *(inner for body in traits.get_subjaxprs(eqn) for inner in walk(body))]


def has_loop(jaxpr: Jaxpr) -> bool:
    return any(traits.get_name(eqn) in ("scan", "while") for eqn in walk(jaxpr))


def get_nesting_depth(jaxpr: Jaxpr, *names: str) -> int:
    """Return the maximum nesting depth of the primitives called `names`."""
    nested = ((eqn, body) for eqn in jaxpr.eqns for body in traits.get_subjaxprs(eqn))
    return max(((traits.get_name(eqn) in names) + get_nesting_depth(body, *names) for eqn, body in nested), default=0)


def evaluate(
    jaxpr: Jaxpr, args: Sequence[Value], rule: Replacement, literal: Callable[[Literal], Value] = lambda x: x.val
) -> list[Array]:
    """Evaluate the top-level equations of a jaxpr with a custom rule.

    Args:
        jaxpr: The jaxpr.
        args: Its inputs.
        rule: `rule(eqn, inputs)` returns the results of `eqn`, or None to bind it unchanged.
        literal: Maps each literal to its value.

    Returns:
        The outputs of `jaxpr`.
    """
    jaxprs.check_input_count(jaxpr, args)
    environment = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*jaxpr.consts, *args), strict=True))

    def read_atom(atom: Atom) -> Array:
        return cast(Array, environment[atom] if isinstance(atom, Var) else literal(atom))

    with markers.remember_caller():
        for eqn in jaxpr.eqns:
            inputs = [read_atom(atom) for atom in eqn.invars]
            with jaxprs.use_eqn_context(eqn):
                results = rule(eqn, inputs)
                # The rows of one array would be mistaken for the results.
                if results is not None and (hasattr(results, "shape") or len(results) != len(eqn.outvars)):
                    raise TypeError(f"The rule must return a list with an array for each result of `{eqn.primitive}`.")
                results = jaxprs.run_eqn(eqn, inputs) if results is None else results
                environment.update(zip(eqn.outvars, results, strict=True))
    return [read_atom(atom) for atom in jaxpr.outvars]


def rewrite_jaxpr(jaxpr: Jaxpr, rule: Replacement) -> Jaxpr:
    """Return `jaxpr` with `rule` applied to its top level, as in `evaluate`."""
    debug = jaxpr.debug_info.with_unknown_names()
    return jaxprs.trace_closed(lambda *args: evaluate(jaxpr, args, rule), jaxpr.in_avals, debug)


def map_equations(jaxpr: Jaxpr, transform: Callable[[Eqn], Eqn]) -> Jaxpr:
    """Apply `transform`, which preserves the variables, to each equation. Return `jaxpr` itself if none changes."""
    eqns = list(map(transform, jaxpr.eqns))
    is_unchanged = all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True))
    return jaxpr if is_unchanged else jaxprs.replace_fields(jaxpr, eqns=eqns)


def map_subjaxprs(eqn: Eqn, transform: Callable[[Jaxpr], Jaxpr]) -> Eqn:
    """Apply `transform`, which preserves the signature, to each jaxpr in the parameters of `eqn`."""

    def transform_parameter(value: object) -> object:
        if isinstance(value, JAXPR_TYPES):
            closed = jaxprs.as_closed(value)
            changed = transform(closed)
            return value if changed is closed else jaxprs.match_closedness(value, changed)
        if isinstance(value, tuple | list) and any(isinstance(item, JAXPR_TYPES) for item in value):
            items = list(map(transform_parameter, value))
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return value._make(items) if hasattr(value, "_make") else tuple(items)
        return value

    params = {name: transform_parameter(value) for name, value in eqn.params.items()}
    return eqn if all(params[name] is value for name, value in eqn.params.items()) else eqn.replace(params=params)


def insert_proxies(jaxpr: Jaxpr, options: Options, *proxies: ProxyPrimitive) -> Jaxpr:
    """Return `jaxpr` with each of `proxies` substituted for its original primitive at the top level."""
    table = {proxy.original: proxy for proxy in proxies}

    def substitute_proxy(eqn: Eqn) -> Eqn:
        if eqn.primitive not in table or not has_known_parameters(eqn):
            return eqn
        return eqn.replace(primitive=table[eqn.primitive], params={**eqn.params, "options": options})

    return jaxprs.replace_fields(jaxpr, eqns=list(map(substitute_proxy, jaxpr.eqns)))
