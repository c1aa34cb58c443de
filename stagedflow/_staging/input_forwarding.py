"""Analysis of whether a value in a jaxpr is a forwarded input.

Flax NNX passes an object's arrays through each transformation and stores the results, which resembles an update.
"""

from stagedflow._compat.jaxprs import Atom, Eqn, Jaxpr, Var
from stagedflow._compat.primitives import get_jax_name, get_subjaxprs

# Primitives that preserve elements. `vmap` and `scan` transpose an axis to the front and back.
_FORWARDING_PRIMITIVES = frozenset(
    {"transpose", "copy", "optimization_barrier", "name", "sharding_constraint", "stage"}
)


def is_forwarded_input(jaxpr: Jaxpr, atom: Atom, input_index: int) -> bool:
    """Return whether `atom` equals the input of `jaxpr` at the negative `input_index`."""
    source, transpose_count = _find_source(jaxpr, atom)
    return source is jaxpr.invars[input_index] and transpose_count % 2 == 0


def _find_source(jaxpr: Jaxpr, atom: Atom) -> tuple[Atom, int]:
    """Return the earliest variable with the same elements as `atom`, and the number of transposes in between."""
    producers = {var: (eqn, i) for eqn in jaxpr.eqns for i, var in enumerate(eqn.outvars)}
    transpose_count = 0
    while (
        type(atom) is Var and atom in producers and (forwarded := _find_forwarded_operand(*producers[atom])) is not None
    ):
        atom, transpose_count = forwarded[0], transpose_count + forwarded[1]
    return atom, transpose_count


def _find_forwarded_operand(eqn: Eqn, result_index: int) -> tuple[Atom, int] | None:
    name = get_jax_name(eqn.primitive)
    if name in _FORWARDING_PRIMITIVES:
        return eqn.invars[result_index], name == "transpose"
    bodies = get_subjaxprs(eqn)
    candidates = set()
    # A body's trailing inputs are its equation's trailing operands. A while loop's first body is its step.
    for body in bodies[:1] if name == "while" else bodies:
        if len(body.outvars) != len(eqn.outvars):
            return None
        source, transpose_count = _find_source(body, body.outvars[result_index])
        indices = [i - len(body.invars) for i, var in enumerate(body.invars) if var is source]
        if not indices or -indices[0] > len(eqn.invars):
            return None
        candidates.add((indices[0], transpose_count))
    return (eqn.invars[min(candidates)[0]], min(candidates)[1]) if len(candidates) == 1 else None
