"""Building, evaluating and pruning jaxprs.

Throughout the package a `Jaxpr` is closed and has no constants: its captured values are its leading inputs.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array
from jax._src.config import eager_constant_folding
from jax._src.interpreters.partial_eval import close_jaxpr, convert_constvars_jaxpr, lower_jaxpr2, make_jaxpr_effects
from jax.extend import core as ir
from jax.extend import linear_util, source_info_util
from jax.extend.core import ClosedJaxpr
from jax.interpreters.ad import add_jaxvals
from jax.interpreters.partial_eval import dce_jaxpr, trace_to_jaxpr_dynamic

from stagedflow._compat.markers import remember_caller

Jaxpr: TypeAlias = ClosedJaxpr
Eqn: TypeAlias = ir.JaxprEqn
Primitive: TypeAlias = ir.Primitive
Var: TypeAlias = ir.Var
Literal: TypeAlias = ir.Literal
Atom: TypeAlias = ir.Var | ir.Literal
Aval: TypeAlias = jax.core.AbstractValue
DebugInfo: TypeAlias = ir.DebugInfo
Params: TypeAlias = jax.core.ParamDict
# A length or the size of an axis, which is symbolic when shapes are polymorphic.
Size: TypeAlias = int | Any
# The value of a variable while a jaxpr is evaluated.
Value: TypeAlias = jax.typing.ArrayLike | jax.Ref

add_cotangents = add_jaxvals
JAXPR_TYPES = (ir.Jaxpr, ClosedJaxpr)
INTERNAL_DEBUG_INFO = DebugInfo("stagedflow", "<rewrite>", None, None)


def make_jaxpr(
    invars: Sequence[Atom], outvars: Sequence[Atom], eqns: Sequence[Eqn], debug: DebugInfo = INTERNAL_DEBUG_INFO
) -> Jaxpr:
    is_high = any(v.aval.is_high for v in (*invars, *outvars)) or any(
        eqn.primitive.is_high(*(v.aval for v in eqn.invars), **eqn.params) for eqn in eqns
    )
    all_effects = make_jaxpr_effects((), invars, outvars, eqns)
    return ClosedJaxpr(ir.Jaxpr((), invars, outvars, eqns, all_effects, debug, is_high), ())


def replace_fields(
    jaxpr: Jaxpr,
    *,
    invars: Sequence[Var] | None = None,
    outvars: Sequence[Atom] | None = None,
    eqns: Sequence[Eqn] | None = None,
) -> Jaxpr:
    """Return `jaxpr` with the given fields replaced. It keeps its constants, and its debug names if they still fit."""
    open_jaxpr = jaxpr.jaxpr
    invars = open_jaxpr.invars if invars is None else invars
    outvars = open_jaxpr.outvars if outvars is None else outvars
    debug = open_jaxpr.debug_info._replace(
        arg_names=open_jaxpr.debug_info.arg_names if len(invars) == len(open_jaxpr.invars) else None,
        result_paths=open_jaxpr.debug_info.result_paths if len(outvars) == len(open_jaxpr.outvars) else None,
    )
    new_effects = (
        open_jaxpr.effects if eqns is None else make_jaxpr_effects(open_jaxpr.constvars, invars, outvars, eqns)
    )
    eqns = open_jaxpr.eqns if eqns is None else eqns
    updated = ir.Jaxpr(open_jaxpr.constvars, invars, outvars, eqns, new_effects, debug, open_jaxpr.is_high)
    return ClosedJaxpr(updated, jaxpr.consts)


def replace_debug_info(jaxpr: Jaxpr, debug: DebugInfo) -> Jaxpr:
    return ClosedJaxpr(jaxpr.jaxpr.replace(debug_info=debug), jaxpr.consts)


def convert_constants_to_inputs(jaxpr: Jaxpr) -> Jaxpr:
    return ClosedJaxpr(convert_constvars_jaxpr(jaxpr.jaxpr), ()) if jaxpr.consts else jaxpr


def as_closed(jaxpr: ir.Jaxpr | Jaxpr) -> Jaxpr:
    """Close a jaxpr from an equation's parameters, where JAX 0.10 keeps some open.

    A library's own primitive may hold one whose constants are elsewhere. Those become inputs.
    """
    if isinstance(jaxpr, ClosedJaxpr):
        return jaxpr
    return close_jaxpr(convert_constvars_jaxpr(jaxpr) if jaxpr.constvars else jaxpr)


def match_closedness(original: ir.Jaxpr | Jaxpr, jaxpr: Jaxpr) -> ir.Jaxpr | Jaxpr:
    """The inverse of `as_closed`."""
    return jaxpr if isinstance(original, ClosedJaxpr) else jaxpr.jaxpr


def trace_flat(
    f: Callable[..., Sequence[Value]], avals: Sequence[Aval], debug: DebugInfo = INTERNAL_DEBUG_INFO
) -> tuple[Jaxpr, list[Array]]:
    """Trace a function without caching or checks.

    Args:
        f: A function from arrays to a list of arrays.
        avals: The types of its arguments.
        debug: The names that JAX uses for it in error messages.

    Returns:
        The jaxpr, and the captured values, which are its leading inputs.
    """
    jaxpr = trace_closed(f, avals, debug)
    return convert_constants_to_inputs(jaxpr), list(jaxpr.consts)


def trace_closed(
    f: Callable[..., Sequence[Value]], avals: Sequence[Aval], debug: DebugInfo = INTERNAL_DEBUG_INFO
) -> Jaxpr:
    """Trace a function that captures no tracer, without caching or checks.

    Args:
        f: A function from arrays to a list of arrays.
        avals: The types of its arguments.
        debug: The names that JAX uses for it in error messages.

    Returns:
        A jaxpr that contains the captured arrays as constants.
    """
    jaxpr, _, consts = trace_to_jaxpr_dynamic(linear_util.wrap_init(f, debug_info=debug), list(avals))
    return ClosedJaxpr(jaxpr, consts)


def check_input_count(jaxpr: Jaxpr, args: Sequence[object]) -> None:
    if len(args) != len(jaxpr.invars):
        raise ValueError(
            f"The jaxpr takes {len(jaxpr.invars)} arrays, but was given {len(args)}. "
            "Give the `.consts` that were staged with it, and then the arguments' arrays."
        )


def run(jaxpr: Jaxpr, *args: Value) -> list[Array]:
    """Evaluate a jaxpr.

    Args:
        jaxpr: The jaxpr.
        *args: Its inputs: any `consts` from staging, then the arguments' arrays.

    Returns:
        The list of its outputs.
    """
    check_input_count(jaxpr, args)
    with remember_caller():
        return list(jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *args))


def run_eqn(eqn: Eqn, args: Sequence[Value]) -> list[Array]:
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


@contextlib.contextmanager
def use_eqn_context(eqn: Eqn) -> Iterator[None]:
    """Give the equations staged in this context the source info of `eqn`, and its placement, metadata and settings."""
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack), eqn.ctx.manager:
        yield


def strip_source_info(eqn: Eqn) -> Eqn:
    return eqn.replace(source_info=source_info_util.new_source_info())


def trace_equations(f: Callable[..., Sequence[Value]], atoms: Sequence[Atom]) -> tuple[list[Eqn], list[Atom]]:
    """Return the equations and results of `f(*atoms)`. `f` must be pure and capture no arrays."""
    with eager_constant_folding(False):
        jaxpr, _ = trace_flat(f, [atom.aval for atom in atoms])
    substitutions = dict(zip(jaxpr.invars, atoms, strict=True))
    substitute = lambda atoms: [substitutions.get(v, v) if type(v) is Var else v for v in atoms]
    return [eqn.replace(invars=substitute(eqn.invars)) for eqn in jaxpr.eqns], substitute(jaxpr.outvars)


def trace_primitive(primitive: Primitive, avals: Sequence[Aval], **params: object) -> Jaxpr:
    """Return a jaxpr that only binds `primitive`."""
    return trace_closed(lambda *args: primitive.bind(*args, **params), avals)


def rebuild_eqn(eqn: Eqn, primitive: Primitive, invars: Sequence[Atom], outvars: Sequence[Atom], params: Params) -> Eqn:
    """Return an equation to replace `eqn`, with its effects recomputed by abstract evaluation."""
    _, new_effects = primitive.abstract_eval(*(v.aval for v in invars), **params)
    return ir.new_jaxpr_eqn(list(invars), list(outvars), primitive, params, new_effects, eqn.source_info, eqn.ctx)


def prune(
    jaxpr: Jaxpr, used_outputs: bool | Sequence[bool] = True, keep_inputs: bool | Sequence[bool] = True
) -> tuple[Jaxpr, list[bool]]:
    """Remove dead code at any depth. Returns the jaxpr and which inputs it still has."""
    used_outputs = [used_outputs] * len(jaxpr.outvars) if isinstance(used_outputs, bool) else used_outputs
    pruned, used_inputs = dce_jaxpr(jaxpr.jaxpr, used_outputs, keep_inputs)
    return (jaxpr if pruned is jaxpr.jaxpr else ClosedJaxpr(pruned, jaxpr.consts)), list(used_inputs)


def lower_types(jaxpr: Jaxpr) -> Jaxpr:
    """Expand JAX's high-level types and primitives."""
    return lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr


def check_jaxpr_in_debug_mode(jaxpr: Jaxpr) -> None:
    if jax.enable_checks.value:
        ir.check_jaxpr(jaxpr.jaxpr)


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)
