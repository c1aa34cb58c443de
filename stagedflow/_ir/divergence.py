"""Types for control flow inside `shard_map` whose predicate differs between devices.

Every value that it computes then varies too, regardless of its type. A replicated operand must be cast to varying
outside, because the transpose of that cast is a `psum`, which deadlocks in a branch that some devices skip.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import TypeVar

import jax
from jax import Array

from stagedflow._compat import jaxprs, primitives
from stagedflow._compat.avals import ShapedArray, attach_current_mesh, get_varying_axes, typeof
from stagedflow._compat.effects import get_used_axis_names
from stagedflow._compat.jaxprs import Aval, Eqn, Jaxpr
from stagedflow._ir import dataflow, inlining, traits, values, walk
from stagedflow._ir.views import Cond, While, as_arrays, view

ControlFlow = TypeVar("ControlFlow", Cond, While)
MeshAxes = frozenset[Hashable]
_RETRACEABLE = frozenset({"scan", "while", "cond", "jit", "region", "remat2"})


class _RetypeError(Exception):
    """The type of a Ref, or of a traced custom derivative, cannot be changed."""


def get_predicate_axes(control: Cond | While) -> MeshAxes:
    return get_varying_axes(typeof(control.index) if isinstance(control, Cond) else control.cond.out_avals[0])


def _find_collective_axes(jaxpr: Jaxpr) -> set[Hashable]:
    """`axis_index` names an axis too, but does not synchronize devices."""
    leaves = (eqn for eqn in walk.walk(jaxpr) if not traits.get_subjaxprs(eqn)) if get_used_axis_names(jaxpr) else ()
    return {
        axis
        for eqn in leaves
        if primitives.get_jax_name(eqn.primitive) != "axis_index"
        for axis in get_used_axis_names(eqn)
    }


def _is_any_replicated(axes: MeshAxes, avals: Sequence[Aval]) -> bool:
    return any(not axes <= get_varying_axes(getattr(aval, "inner_aval", aval)) for aval in avals)


def _cast_to_varying(axes: MeshAxes, x: Array) -> Array:
    if isinstance(typeof(x), ShapedArray):
        return values.make_varying(x, axes)
    if _is_any_replicated(axes, [typeof(x)]):
        raise _RetypeError
    return x


def _run_varying(axes: MeshAxes, eqn: Eqn, inputs: list[Array]) -> list[Array]:
    """Evaluate `eqn` with all its operands and results varying along `axes`."""
    name = traits.get_name(eqn)
    if name == "pvary":
        return [values.make_varying(x, eqn.params["axes"]) for x in inputs]
    has_user_code = traits.get_subjaxprs(eqn) and not name.startswith(("scatter", "reduce", "select_and"))
    if has_user_code and _is_any_replicated(axes, [atom.aval for atom in (*eqn.invars, *eqn.outvars)]):
        if name not in _RETRACEABLE or eqn.primitive.name == "call_hi_primitive":
            raise _RetypeError
        eqn = walk.map_subjaxprs(eqn, functools.partial(_retype_jaxpr, axes))
    return jaxprs.run_eqn(eqn, [_cast_to_varying(axes, x) for x in inputs])


def _retype_jaxpr(axes: MeshAxes, jaxpr: Jaxpr) -> Jaxpr:
    def add_axes(aval: ShapedArray) -> Aval:
        return aval.update(manual_axis_type=aval.mat.update(varying=axes | get_varying_axes(aval)))

    def run_jaxpr(*args: Array) -> list[Array]:
        return [_cast_to_varying(axes, y) for y in walk.evaluate(jaxpr, args, functools.partial(_run_varying, axes))]

    avals = [
        add_axes(aval) if isinstance(aval, ShapedArray) else aval for aval in map(attach_current_mesh, jaxpr.in_avals)
    ]
    return jaxprs.trace_closed(run_jaxpr, avals, jaxpr.debug_info)


def match_predicate_axes(control: ControlFlow) -> ControlFlow | None:
    """Return `control` with operands and results that vary along its predicate's axes, or None if it is impossible."""
    axes = get_predicate_axes(control)
    if not axes or not any(_is_any_replicated(axes, body.in_avals + body.out_avals) for body in control.bodies):
        return control
    if any(axes & _find_collective_axes(body) for body in control.bodies):
        return None
    try:
        bodies = [_retype_jaxpr(axes, body) for body in control.bodies]
        operands = [_cast_to_varying(axes, x) for x in as_arrays(control.operands)]
    except _RetypeError:
        return None
    if isinstance(control, Cond):
        return control.replace(branches=bodies, args=operands[1:])
    return While.from_params(operands, {**control.params, "body_jaxpr": bodies[0], "cond_jaxpr": bodies[1]})


def _is_shard_map(eqn: Eqn) -> bool:
    return primitives.get_jax_name(eqn.primitive) == "shard_map"


def _find_untyped_axes(eqn: Eqn) -> MeshAxes:
    """Return the axes along which the predicate of a `cond` or `while` varies, if the types of `eqn` omit them."""
    if not isinstance(control := view(eqn), Cond | While):
        return frozenset()
    axes = get_varying_axes(eqn.invars[0].aval if isinstance(control, Cond) else control.cond.out_avals[0])
    can_diverge = not any(axes & _find_collective_axes(body) for body in control.bodies)
    avals = [var.aval for var in dataflow.filter_variables((*eqn.invars, *eqn.outvars))]
    return axes if can_diverge and _is_any_replicated(axes, avals) else frozenset()


def _find_nested_untyped_axes(eqn: Eqn) -> MeshAxes:
    """Return those of `eqn` and of the equations inside it, except inside a `shard_map`."""
    bodies = () if _is_shard_map(eqn) else traits.get_subjaxprs(eqn)
    return _find_untyped_axes(eqn).union(*(_find_nested_untyped_axes(inner) for body in bodies for inner in body.eqns))


def _is_mistyped(eqn: Eqn) -> bool:
    """Return whether `eqn` has untyped axes at any depth, including inside a `shard_map`."""
    return any(map(_find_untyped_axes, walk.collect_nested_eqns(eqn)))


def _fix_equation(eqn: Eqn, inputs: list[Array]) -> list[Array] | None:
    if traits.get_name(eqn) == "jit" and (body := inlining.get_inlinable_body(eqn)) is not None:
        return walk.evaluate(body, inputs, _fix_equation)
    if _is_shard_map(eqn) and _is_mistyped(eqn):

        def run_shard(*args: Array) -> tuple[Array, ...]:
            return tuple(walk.evaluate(traits.get_subjaxprs(eqn)[0], args, _fix_equation))

        params = {key: eqn.params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
        return list(jax.shard_map(run_shard, axis_names=eqn.params["newly_manual_axes"], **params)(*inputs))
    added_axes = (
        get_varying_axes(typeof(x)) - get_varying_axes(atom.aval) for x, atom in zip(inputs, eqn.invars, strict=True)
    )
    axes = _find_nested_untyped_axes(eqn).union(*added_axes)
    return _run_varying(axes, eqn, inputs) if axes else None


def fix_varying_axes(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr`, which has lax's control flow, with types that include every axis along which a value varies."""
    if not any(map(_is_mistyped, jaxpr.eqns)):
        return jaxpr
    try:
        return walk.rewrite_jaxpr(jaxpr, _fix_equation)
    except _RetypeError:
        return jaxpr
