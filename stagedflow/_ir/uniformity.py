"""Uniformity analysis of jaxprs: which values may differ between batch elements, given the inputs that do.

With an `axis`, the result is that of JAX's batching rules for that `vmap`. Without one, it is a conservative result
from data dependence alone, which traces nothing and needs no batching rule.
"""

from collections.abc import Sequence

from stagedflow._compat import transforms
from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compat.transforms import AxisData
from stagedflow._ir import dataflow
from stagedflow._ir.lists import filter_list
from stagedflow._ir.views import Scan, While


def find_varying_outputs(jaxpr: Jaxpr, is_varying: Sequence[bool], axis: AxisData | None = None) -> list[bool]:
    """Return a flag for each output of `jaxpr`, given one in `is_varying` for each input."""
    if axis is not None:
        return transforms.find_batched_outputs(jaxpr, axis, is_varying)
    dependents = dataflow.find_dependents(jaxpr, filter_list(jaxpr.invars, is_varying))
    return [dataflow.contains_atom(atom, dependents) for atom in jaxpr.outvars]


def find_varying_inputs(loop: Scan | While, is_varying: Sequence[bool], axis: AxisData | None = None) -> list[bool]:
    """Return which inputs of `loop.body` vary in any iteration, given those that do in the first.

    Only batch elements that are still active count, so a varying predicate does not make the carry vary.
    """
    start, end = len(loop.consts), len(loop.consts) + len(loop.carry)

    def propagate(flags: list[bool]) -> list[bool]:
        return [*flags[:start], *find_varying_outputs(loop.body, flags, axis)[: len(loop.carry)], *flags[end:]]

    return dataflow.solve_fixed_point(propagate, is_varying)


def has_varying_predicate(loop: While, is_varying: Sequence[bool], axis: AxisData | None = None) -> bool:
    """Return whether the trip count may vary. `loop.cond` and `loop.body` must take the same constants."""
    return find_varying_outputs(loop.cond, find_varying_inputs(loop, is_varying, axis), axis)[0]
