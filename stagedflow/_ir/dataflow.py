"""Data dependence between the variables of a jaxpr, and the evaluation of a slice of it."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TypeGuard

import numpy as np
from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.effects import get_side_effects
from stagedflow._compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var


def filter_variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if type(atom) is Var]


def collect_results(eqns: Iterable[Eqn]) -> set[Var]:
    return {var for eqn in eqns for var in eqn.outvars}


def contains_atom(atom: Atom, container: Container[Var]) -> TypeGuard[Var]:
    """Return `atom in container`, for literals too, which are unhashable."""
    return type(atom) is Var and atom in container


def is_zero_literal(atom: Atom) -> bool:
    return isinstance(atom, Literal) and not np.any(atom.val)


def find_dependents(jaxpr: Jaxpr, sources: Iterable[Var]) -> set[Var]:
    """Return `sources` and every variable that depends on one of them."""
    dependents = set(sources)
    for eqn in jaxpr.eqns:
        if not dependents.isdisjoint(filter_variables(eqn.invars)):
            dependents.update(eqn.outvars)
    return dependents


def find_computable_eqns(jaxpr: Jaxpr, sources: Iterable[Var], predicate: Callable[[Eqn], bool]) -> list[Eqn]:
    """Return the equations that can be computed from `sources` using only equations that satisfy `predicate`."""
    available, eqns = set(sources), []
    for eqn in jaxpr.eqns:
        if available.issuperset(filter_variables(eqn.invars)) and predicate(eqn):
            available.update(eqn.outvars)
            eqns.append(eqn)
    return eqns


def slice_backward(
    jaxpr: Jaxpr, outputs: Iterable[Atom], known: Container[Var] = (), effects: bool = False
) -> list[Eqn]:
    """Return the equations that compute `outputs` from `known`, in order, and with `effects` also the effectful."""
    live, eqns = {var for var in filter_variables(outputs) if var not in known}, []
    for eqn in reversed(jaxpr.eqns):
        if not live.isdisjoint(eqn.outvars) or (effects and eqn.effects and get_side_effects(eqn)):
            live.update(var for var in filter_variables(eqn.invars) if var not in known)
            eqns.append(eqn)
    return eqns[::-1]


def find_free_variables(eqns: Sequence[Eqn], outputs: Iterable[Atom] = ()) -> list[Var]:
    """Return the distinct variables that `eqns` or `outputs` use and that `eqns` do not define."""
    defined = collect_results(eqns)
    used = filter_variables((*(atom for eqn in eqns for atom in eqn.invars), *outputs))
    return [var for var in dict.fromkeys(used) if var not in defined]


def find_used_inputs(jaxpr: Jaxpr) -> list[bool]:
    used = set(find_free_variables(jaxpr.eqns, jaxpr.outvars))
    return [var in used for var in jaxpr.invars]


def solve_fixed_point(propagate: Callable[[list[bool]], Sequence[bool]], flags: Sequence[bool]) -> list[bool]:
    """Return the least set of flags that includes `flags` and is closed under `propagate`."""
    flags = list(flags)
    while (updated := [a or b for a, b in zip(flags, propagate(flags), strict=True)]) != flags:
        flags = updated
    return flags


def find_reached_carries(
    propagate: Callable[[Jaxpr, list[bool]], Sequence[bool]], body: Jaxpr, inputs: Sequence[bool]
) -> list[bool]:
    """Return the carries of a while loop that the flagged `inputs` reach. `propagate(body, inputs)` is one step."""
    const_count = len(body.invars) - len(body.outvars)
    return solve_fixed_point(lambda flags: propagate(body, [*inputs[:const_count], *flags]), inputs[const_count:])


def evaluate_slice(
    jaxpr: Jaxpr, known: Mapping[Var, Array], outputs: Sequence[Atom], effects: bool = False
) -> list[Array]:
    """Evaluate `outputs`, given the values of the variables in `known`."""
    environment = {**dict(zip(jaxpr.constvars, jaxpr.consts, strict=True)), **known}

    def read_atom(atom: Atom) -> Array:
        return atom.val if isinstance(atom, Literal) else environment[atom]

    for eqn in slice_backward(jaxpr, outputs, known, effects):
        with jaxprs.use_eqn_context(eqn):
            for var, value in zip(eqn.outvars, jaxprs.run_eqn(eqn, list(map(read_atom, eqn.invars))), strict=True):
                environment.setdefault(var, value)
    return list(map(read_atom, outputs))
