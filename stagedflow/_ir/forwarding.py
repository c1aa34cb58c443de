"""Binding a loop or `cond` without the operands that it only forwards to its results.

Such a value then stays unbatched under vmap, and is not saved once per step for a gradient.
"""

from collections.abc import Sequence

from jax import Array

from stagedflow._compat.jaxprs import Atom, Jaxpr, Var, replace_fields
from stagedflow._ir.divergence import match_predicate_axes
from stagedflow._ir.lists import fill_missing, filter_list, split_list
from stagedflow._ir.views import Cond, Scan, View, While, as_arrays

# For each result, the operand that is forwarded to it, or None.
Forwarded = Sequence[Array | None]


def bind_forwarding(control: View) -> list[Array]:
    return _bind_cond(control) if isinstance(control, Cond) else _bind_loop(control)


def _get_computed_outputs(jaxpr: Jaxpr, forwarded: Forwarded) -> list[Atom]:
    return [atom for atom, operand in zip(jaxpr.outvars, forwarded, strict=True) if operand is None]


def _bind_loop(loop: Scan | While) -> list[Array]:
    """A loop-invariant carry becomes a constant."""
    _, carry, xs = loop.inputs
    is_invariant = [old is new for old, new in zip(carry, loop.outputs[0], strict=True)]
    forwarded = [x if flag else None for x, flag in zip(as_arrays(loop.carry), is_invariant, strict=True)]
    if isinstance(loop, Scan):
        stacked = dict(zip(xs, as_arrays(loop.xs), strict=True))
        forwarded += [stacked.get(y) if type(y) is Var else None for y in loop.outputs[1]]
    if all(operand is None for operand in forwarded):
        return loop.bind()

    def reorder_inputs(jaxpr: Jaxpr, const_count: int) -> list[Var]:
        consts, carry, xs = split_list(jaxpr.invars, const_count, len(is_invariant))
        return [*consts, *filter_list(carry, is_invariant), *filter_list(carry, is_invariant, False), *xs]

    invariants = filter_list(loop.carry, is_invariant)
    if isinstance(loop, While):
        cond = replace_fields(loop.cond, invars=reorder_inputs(loop.cond, len(loop.cond_consts)))
        loop = loop.replace(cond=cond, cond_consts=[*loop.cond_consts, *invariants])
    outputs = _get_computed_outputs(loop.body, forwarded)
    body = replace_fields(loop.body, invars=reorder_inputs(loop.body, len(loop.consts)), outvars=outputs)
    loop = loop.replace(
        body=body, consts=[*loop.consts, *invariants], carry=filter_list(loop.carry, is_invariant, False)
    )
    return fill_missing(forwarded, loop.bind())


def _find_forwarded_indices(branch: Jaxpr) -> list[int | None]:
    indices = {var: i for i, var in enumerate(branch.invars)}
    return [indices.get(y) if type(y) is Var else None for y in branch.outvars]


def _bind_cond(cond: Cond) -> list[Array]:
    """An operand is forwarded if every branch returns it at the same index."""
    args, by_output = as_arrays(cond.args), zip(*map(_find_forwarded_indices, cond.branches), strict=True)
    forwarded = [None if i is None or any(j != i for j in others) else args[i] for i, *others in by_output]
    if any(operand is not None for operand in forwarded):
        branches = [
            replace_fields(branch, outvars=_get_computed_outputs(branch, forwarded)) for branch in cond.branches
        ]
        cond = cond.replace(branches=branches)
    return fill_missing(forwarded, (match_predicate_axes(cond) or cond).bind())
