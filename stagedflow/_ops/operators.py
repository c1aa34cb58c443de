"""Detection of whether the operator of an `associative_scan` takes batches of elements or single elements."""

import warnings
from collections.abc import Sequence

import jax

from stagedflow._compat.avals import ShapedArray
from stagedflow._ir.lists import split_list
from stagedflow._rules.recurrence import Operator
from stagedflow.extend import Eqn, Jaxpr, walk
from stagedflow.extend.jaxprs import trace_flat

# The batch size for probing an operator. It is prime, so no other axis is likely to be a multiple of it.
_PROBE_SIZE = 10007
_AXIS_PARAMETERS = ("axis", "dimension", "dimensions")  # parameters of `cumsum`, `sort`, `rev` and the like


def vectorize_operator(combine: Operator, avals: Sequence[ShapedArray], axis: int) -> Operator:
    """Return a form of `combine` that accepts arrays like `avals` with any number of elements along `axis`."""
    get_shapes = lambda *size: [(*aval.shape[:axis], *size, *aval.shape[axis + 1 :]) for aval in avals]
    batched = _try_trace(combine, avals, get_shapes(_PROBE_SIZE))
    if batched is not None and not any(map(_mixes_elements, walk(batched))):
        return combine
    # If neither form traces, `combine` raises its own error on the real arrays.
    return combine if _try_trace(combine, avals, get_shapes()) is None else jax.vmap(combine, axis, axis)


def _try_trace(combine: Operator, avals: Sequence[ShapedArray], shapes: Sequence[tuple[int, ...]]) -> Jaxpr | None:
    get_replicated_sharding = lambda aval: aval.sharding.update(spec=jax.P())
    elements = [
        aval.update(shape=shape, sharding=get_replicated_sharding(aval))
        for aval, shape in zip(avals, shapes, strict=True)
    ]
    try:
        with warnings.catch_warnings(action="ignore"):  # they would mention shapes that the user never passed
            return trace_flat(lambda *operands: combine(*split_list(operands, len(avals))), elements * 2)[0]
    except Exception:  # user code may raise any exception on the wrong shapes
        return None


def _mixes_elements(eqn: Eqn) -> bool:
    """Return whether `eqn` reduces, indexes or permutes the batch axis."""
    find_batch_axes = lambda atom: [
        i
        for i, size in enumerate(getattr(atom.aval, "shape", ()))
        if type(size) is int and size and size % _PROBE_SIZE == 0
    ]
    axes = {axis for atom in eqn.invars for axis in find_batch_axes(atom)}
    if not axes or not eqn.outvars:
        return False
    if not any(map(find_batch_axes, eqn.outvars)):
        return True
    if [atom.aval for atom in eqn.invars] != [var.aval for var in eqn.outvars]:
        return False
    return any(not axes.isdisjoint(jax.tree.leaves(eqn.params.get(name))) for name in _AXIS_PARAMETERS)
