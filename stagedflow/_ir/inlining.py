"""The legality of inlining a call, and evaluators that inline calls."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from jax import Array, lax

from stagedflow._cache.signature import get_defined_call, has_lowering_options
from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Eqn, Jaxpr, Var
from stagedflow._compat.lowering import Target
from stagedflow._compat.primitives import has_default_context
from stagedflow._ir import traits, walk
from stagedflow._ir.lists import filter_list, merge_lists
from stagedflow._ir.views import view

if TYPE_CHECKING:  # it imports this module
    from stagedflow._ir.definition import Call


def get_inlinable_body(eqn: Eqn, target: Target | None = None) -> Jaxpr | None:
    """Return the jaxpr that can replace `eqn` once no transformation remains to be applied, or None.

    A defined primitive with a lowering of its own can be inlined only if `target` is given.
    """
    name, params = traits.get_name(eqn), eqn.params
    if not has_default_context(eqn) or has_lowering_options(eqn):
        return None
    if (call := get_defined_call(eqn)) is not None:
        jaxpr = params["call_jaxpr"]
        return jaxpr if call.lowers_as(jaxpr) else target and cast("Call", call).get_lowered_jaxpr(target, jaxpr)
    if name == "custom_linear_solve":
        return _get_linear_solve_body(eqn)
    return None if traits.get_traits(eqn).is_pinned else traits.get_callee(eqn)


def _get_linear_solve_body(eqn: Eqn) -> Jaxpr:
    solve, lengths = eqn.params["jaxprs"].solve, eqn.params["const_lengths"]
    start, end = lengths.matvec + lengths.vecmat, sum(lengths)
    unused = [Var(atom.aval) for atom in eqn.invars]
    consts, rhs = solve.invars[: lengths.solve], solve.invars[lengths.solve :]
    invars = [*unused[:start], *consts, *unused[start + lengths.solve : end], *rhs]
    return jaxprs.replace_fields(solve, invars=invars)


def prepare_call_inputs(eqn: Eqn, inputs: list[Array]) -> list[Array]:
    """Return the inputs of the inlined body of `eqn`. A checkpoint keeps its barrier against XLA's CSE."""
    if traits.get_name(eqn) != "remat2" or not eqn.params.get("differentiated"):
        return inputs
    flags = eqn.params["prevent_cse"]
    flags = [flags] * len(inputs) if isinstance(flags, bool) else flags
    flags = [flag and not jaxprs.is_ref(atom.aval) for flag, atom in zip(flags, eqn.invars, strict=True)]
    if not any(flags):
        return inputs
    return merge_lists(flags, lax.optimization_barrier(filter_list(inputs, flags)), filter_list(inputs, flags, False))


def run_inlined(jaxpr: Jaxpr, *args: Array) -> list[Array]:
    """Evaluate `jaxpr` with every call inlined, at every depth. Custom derivatives are lost."""

    def inline_call(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        if (body := get_inlinable_body(eqn)) is not None:
            return run_inlined(body, *prepare_call_inputs(eqn, inputs))
        control = view(eqn, inputs)
        return None if control is None else control.map_bodies(run_inlined).bind()

    return walk.evaluate(jaxpr, args, inline_call)


def inline_jits(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` with its top-level `jit` calls inlined, which changes no derivative."""

    def get_jit_body(eqn: Eqn) -> Jaxpr | None:
        return get_inlinable_body(eqn) if traits.get_name(eqn) == "jit" else None

    def inline_call(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        body = get_jit_body(eqn)
        return None if body is None else walk.evaluate(body, inputs, inline_call)

    return walk.rewrite_jaxpr(jaxpr, inline_call) if any(map(get_jit_body, jaxpr.eqns)) else jaxpr
