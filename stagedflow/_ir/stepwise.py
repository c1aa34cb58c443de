"""Op-by-op evaluation of a jaxpr, including its loops, so that `jax_debug_nans` reports the user's source line."""

import linecache
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Eqn, Jaxpr, Value
from stagedflow._compat.tracebacks import get_source_line
from stagedflow._ir import traits, values, walk
from stagedflow._ir.lists import split_list
from stagedflow._ir.views import Cond, Scan, While, as_arrays, view


def _run_scan(loop: Scan) -> list[Array]:
    carry, rows = as_arrays(loop.carry), {}
    for i in reversed(range(loop.length)) if loop.reverse else range(loop.length):
        slices = [values.get_row(xs, i) for xs in as_arrays(loop.xs)]
        carry, rows[i] = split_list(run_stepwise(loop.body, *as_arrays(loop.consts), *carry, *slices), len(carry))
    return [*carry, *map(jnp.stack, zip(*(rows[i] for i in range(loop.length)), strict=True))]


def _run_while(loop: While) -> list[Array]:
    carry = as_arrays(loop.carry)
    while run_stepwise(loop.cond, *as_arrays(loop.cond_consts), *carry)[0]:
        carry = run_stepwise(loop.body, *as_arrays(loop.consts), *carry)
    return carry


def _run_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
    control = view(eqn, inputs)
    if isinstance(control, Cond):
        return run_stepwise(control.branches[int(inputs[0])], *inputs[1:])
    if isinstance(control, Scan):
        return _run_scan(control) if control.length else None
    if isinstance(control, While):
        return _run_while(control.with_scalar_predicate())
    if traits.get_name(eqn) == "region":
        return run_stepwise(eqn.params["call_jaxpr"], *inputs)
    try:
        return jaxprs.run_eqn(eqn, inputs)
    except FloatingPointError as error:
        path, _, number = get_source_line(eqn).rpartition(":")
        if path:
            error.add_note(f"It was computed at {path}:{number}: {linecache.getline(path, int(number)).strip()}")
        raise


def run_stepwise(jaxpr: Jaxpr, *args: Value) -> list[Array]:
    return walk.evaluate(jaxpr, args, _run_equation)
