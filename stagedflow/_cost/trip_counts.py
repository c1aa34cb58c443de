"""The estimated number of iterations of a loop."""

import math

import numpy as np

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Eqn, Literal, Var
from stagedflow._ir import traits
from stagedflow._ir.views import While

# Assumed for a loop whose trip count is known only at run time.
DEFAULT_TRIP_COUNT = 16
# The relative growth of the maximum trip count in a batch each time that the batch size doubles.
_DIVERGENCE_PER_DOUBLING = 1 / 8


def _find_counter_trip_count(eqn: Eqn) -> int | None:
    """Return the trip count of a while loop whose predicate is `counter < limit`, with both constant on entry."""
    loop = While.of(eqn)
    predicate = next((inner for inner in loop.cond.eqns if loop.cond.outvars[0] in inner.outvars), None)
    if predicate is None or traits.get_name(predicate) != "lt":
        return None
    if get_array_type(predicate.invars[0]).dtype.kind not in "iu":
        return None
    operands = dict(zip(loop.cond.invars, (*loop.cond_consts, *loop.carry), strict=True))
    start, limit = (operands.get(atom) if isinstance(atom, Var) else atom for atom in predicate.invars)
    if not (isinstance(start, Literal) and isinstance(limit, Literal)):
        return None
    # A limit that the body updates, as in a bisection, says nothing about the trip count.
    carry_inputs = loop.cond.invars[len(loop.cond_consts) :]
    if predicate.invars[1] in carry_inputs:
        index = carry_inputs.index(predicate.invars[1])
        if loop.body.outvars[index] is not loop.inputs[1][index]:
            return None
    return max(0, int(np.max(limit.val)) - int(np.min(start.val)))


def find_static_trip_count(eqn: Eqn) -> int | None:
    """Return the length of a scan, or the constant counter bound of a while loop. None if there is neither."""
    name = traits.get_name(eqn)
    if name == "scan":
        return length if isinstance(length := eqn.params["length"], int) else None
    return _find_counter_trip_count(eqn) if name == "while" else None


def estimate_dynamic_trip_count(batch_size: int = 1) -> float:
    """Estimate the maximum trip count among `batch_size` loops with data-dependent predicates."""
    return DEFAULT_TRIP_COUNT * (1 + _DIVERGENCE_PER_DOUBLING * math.log2(max(batch_size, 1)))


def estimate_trip_count(eqn: Eqn, batch_size: int = 1) -> float:
    """Estimate how often `eqn` runs its body, which is once unless it is a loop.

    `batch_size` is the number of batch elements with separate predicates that iterate until the last terminates.
    """
    if traits.get_name(eqn) not in ("scan", "while"):
        return 1
    count = find_static_trip_count(eqn)
    return estimate_dynamic_trip_count(batch_size) if count is None else count
