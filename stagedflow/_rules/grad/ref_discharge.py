"""Discharging the Refs of a while loop into its carry, so that a step can be rematerialized.

JAX's own discharge drops every custom derivative rule, so it is applied only to the reads and writes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
from jax import Array

from stagedflow._compat import jaxprs, transforms
from stagedflow._compat.avals import get_referent, typeof
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._ir import traits, walk
from stagedflow._ir.forwarding import bind_forwarding
from stagedflow._ir.lists import split_list
from stagedflow._ir.options import DEFAULTS
from stagedflow._ir.region import run_in_region
from stagedflow._ir.views import Cond, Scan, View, While, view


@dataclasses.dataclass(eq=False)
class _Cell:
    """A mutable cell that replaces a Ref while a jaxpr is interpreted."""

    value: Array


def _find_cells(operands: Sequence[object]) -> list[_Cell]:
    return list(dict.fromkeys(x for x in operands if isinstance(x, _Cell)))


def _run_discharged(cells: Sequence[_Cell], state: Sequence[Array], jaxpr: Jaxpr, *args: object) -> list[Array]:
    """Run `jaxpr` on copies of `cells` that hold `state`. Returns their final values, and then its results."""
    copies = dict(zip(cells, map(_Cell, state), strict=True))
    # The interpreter passes a cell along as it does an array, and `_discharge_eqn` handles each equation that gets one.
    inputs = cast(list[Array], [copies[x] if isinstance(x, _Cell) else x for x in args])
    results = walk.evaluate(jaxpr, inputs, _discharge_eqn)
    return [*(cell.value for cell in copies.values()), *results]


def _discharge_control_flow(cells: Sequence[_Cell], operation: View) -> View:
    """Return `operation` with the values of `cells` as its leading results."""
    initial = [cell.value for cell in cells]
    if isinstance(operation, Cond):
        branches: list[Callable[[], list[Array]]] = [
            functools.partial(_run_discharged, cells, initial, branch, *operation.args) for branch in operation.branches
        ]
        return Cond.trace(operation.index, branches).replace(platforms=operation.platforms)

    def run_body(jaxpr: Jaxpr, consts: Sequence[object], *state: Array) -> list[Array]:
        return _run_discharged(cells, state[: len(cells)], jaxpr, *consts, *state[len(cells) :])

    step, carry = functools.partial(run_body, operation.body, operation.consts), [*initial, *operation.carry]
    if isinstance(operation, While):
        return While.trace(lambda *state: run_body(operation.cond, operation.cond_consts, *state)[-1], step, carry)
    scan = Scan.trace(lambda c, x: split_list(step(*c, *x), len(c)), carry, operation.xs, operation.length)
    return scan.replace(reverse=operation.reverse, unroll=operation.unroll)


def _update_cells(cells: Sequence[_Cell], outputs: Sequence[Array]) -> list[Array]:
    """Store the leading `outputs` in `cells`, and return the rest."""
    state, results = split_list(outputs, len(cells))
    for cell, value in zip(cells, state, strict=True):
        cell.value = value
    return results


def _discharge_call(cells: Sequence[_Cell], eqn: Eqn, inputs: Sequence[object]) -> list[Array]:
    written: list[_Cell] = []
    (callee,) = traits.get_subjaxprs(eqn)

    def run_callee() -> list[Array]:
        state, results = split_list(_run_discharged(cells, [cell.value for cell in cells], callee, *inputs), len(cells))
        updates = {cell: value for cell, value in zip(cells, state, strict=True) if value is not cell.value}
        written.extend(updates)
        return [*updates.values(), *results]

    outputs = run_in_region(run_callee, options=eqn.params.get("options", DEFAULTS))
    return _update_cells(written, outputs)


def _discharge_with_jax(eqn: Eqn, inputs: Sequence[Array]) -> list[Array]:
    environment = {atom: x for atom, x in zip(eqn.invars, inputs, strict=True) if isinstance(atom, jaxprs.Var)}
    cell_mask = [isinstance(x, _Cell) for x in environment.values()]
    discharged = transforms.discharge_refs(jaxprs.make_jaxpr(list(environment), eqn.outvars, [eqn]), cell_mask)
    outputs = jaxprs.run(discharged, *(x.value if isinstance(x, _Cell) else x for x in environment.values()))
    results, state = split_list(outputs, len(eqn.outvars))
    _update_cells(_find_cells(inputs), state)
    return results


def _discharge_eqn(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
    if not (cells := _find_cells(inputs)):
        return None
    if (operation := view(eqn, inputs)) is not None and not _find_cells(getattr(operation, "xs", ())):
        return _update_cells(cells, bind_forwarding(_discharge_control_flow(cells, operation)))
    if traits.get_name(eqn) in ("region", "jit", "closed_call", "remat2"):
        return _discharge_call(cells, eqn, inputs)
    return _discharge_with_jax(eqn, inputs)


def bind_discharged(loop: While, bind: Callable[[While], list[Array]]) -> list[Array]:
    """Return `bind(loop)`, with the Refs read before the loop and written after it."""
    is_ref = lambda x: jaxprs.is_ref(typeof(x))
    refs = {id(get_referent(x)): cast(jax.Ref, x) for x in (*loop.cond_consts, *loop.consts) if is_ref(x)}
    if not refs:
        return bind(loop)
    cells = {key: _Cell(ref[...]) for key, ref in refs.items()}
    replace_refs = lambda consts: [cells[id(get_referent(x))] if is_ref(x) else x for x in consts]
    loop = loop.replace(cond_consts=replace_refs(loop.cond_consts), consts=replace_refs(loop.consts))
    state, carry = split_list(bind(cast(While, _discharge_control_flow(list(cells.values()), loop))), len(cells))
    for ref, cell, final_value in zip(refs.values(), cells.values(), state, strict=True):
        if final_value is not cell.value:
            ref[...] = final_value
    return carry
