"""The batching rules that a region substitutes for those of its `cond` and `while` equations.

A rule returns None to fall back to lax's, as it must if one batch element can observe another.
"""

import functools
from collections.abc import Sequence

from jax import Array

from stagedflow._compat import jaxprs, proxies
from stagedflow._compat.effects import get_side_effects, get_used_axis_names, has_refs_or_io
from stagedflow._compat.jaxprs import Jaxpr, Params
from stagedflow._compat.runtime import weak_cache
from stagedflow._compat.tables import Rule
from stagedflow._compat.transforms import AxisData, Batched, Dims
from stagedflow._ir import uniformity, walk
from stagedflow._ir.batch import Batch
from stagedflow._ir.divergence import match_predicate_axes
from stagedflow._ir.options import DEFAULTS, Options
from stagedflow._ir.views import Cond, While, as_arrays
from stagedflow._passes.context import PassContext
from stagedflow._rules.vmap import batch_elements, batched_call
from stagedflow._rules.vmap.batch_elements import Arrays
from stagedflow._rules.vmap.cond_strategies import DivergentCond
from stagedflow._rules.vmap.divergent_flow import DivergentFlow
from stagedflow._rules.vmap.while_strategies import DivergentWhile


def _needs_lax_rule(bodies: Sequence[Jaxpr]) -> bool:
    """A collective needs all batch elements and devices. Refs and I/O have no lax rule, so they never fall back."""
    if any(map(get_used_axis_names, bodies)):
        return True
    return not all(map(batch_elements.are_independent, bodies)) and not any(map(has_refs_or_io, bodies))


def _batch_divergent(flow: DivergentFlow, batch: Batch, args: Arrays) -> Batched:
    if batch_elements.is_empty(batch):  # there is no source element, and JAX cannot index an empty Ref
        outputs: Arrays = batch_elements.create_zeros(batch, flow.bodies[0].out_avals, *args)
    elif any(map(get_side_effects, flow.bodies)):
        outputs = flow.run_sequentially(batch, *args)
    else:
        outputs = batched_call.bind_divergent(flow, batch, args)
    return outputs, [0] * len(outputs)


def _batch_uniform_cond(batch: Batch, cond: Cond) -> Batched:
    """Equivalent to lax's rule for an unbatched index, which rejects Refs and `io_callback`."""
    if not any(batch.is_batched):
        return cond.bind(), [None] * len(cond.branches[0].outvars)
    by_branch = (uniformity.find_varying_outputs(branch, batch.is_batched, batch.axis) for branch in cond.branches)
    is_output_batched = list(map(any, zip(*by_branch, strict=True)))

    def run_branch(branch: Jaxpr, *args: Array) -> list[Array]:
        return batch.map_to(is_output_batched, functools.partial(jaxprs.run, branch), *args)

    return cond.map_bodies(run_branch).bind(), [0 if flag else None for flag in is_output_batched]


def _batch_cond(axis: AxisData, args: Arrays, dims: Dims, params: Params) -> Batched | None:
    cond = Cond.from_params(args, params)
    if dims[0] is None and not any(map(has_refs_or_io, cond.branches)):
        return None
    normalized = Batch.from_dims(axis, args, dims)
    if normalized is None or cond.platforms is not None or _needs_lax_rule(cond.branches):
        return None
    batch, args = normalized
    cond = Cond.from_params(args, params)
    if dims[0] is None and not (batch_elements.is_empty(batch) and any(batch.is_batched)):
        return _batch_uniform_cond(batch.with_batched_flags(batch.is_batched[1:]), cond)
    if (retyped := match_predicate_axes(cond)) is None:
        return None
    flow = DivergentCond(retyped.bodies, DEFAULTS, PassContext())
    return _batch_divergent(flow, batch, as_arrays(retyped.operands))


def _has_batched_predicate(batch: Batch, loop: While) -> bool:
    try:
        return uniformity.has_varying_predicate(loop, batch.is_batched, batch.axis)
    except Exception:  # JAX rejects some effects with a bare `Exception`, but sequential execution needs no rule
        if not any(map(get_side_effects, loop.bodies)):
            raise
        return uniformity.has_varying_predicate(loop, batch.is_batched)


def _batch_while(axis: AxisData, args: Arrays, dims: Dims, params: Params) -> Batched | None:
    normalized = Batch.from_dims(axis, args, dims)
    if normalized is None or not any(normalized[0].is_batched):
        return None
    batch, args = normalized
    loop = While.from_params(args, params)
    if loop.has_array_predicate or _needs_lax_rule(loop.bodies):
        return None
    loop = loop.with_shared_consts()
    if not _has_batched_predicate(batch, loop) or (retyped := match_predicate_axes(loop)) is None:
        return None
    flow = DivergentWhile(retyped.bodies, params["options"], PassContext())
    return _batch_divergent(flow, batch, as_arrays(retyped.args))


_PROXIES = (
    proxies.create_vmap_proxy(Cond.primitive, _batch_cond),
    proxies.create_vmap_proxy(While.primitive, _batch_while),
)


@weak_cache
def _insert_proxies(jaxpr: Jaxpr, options: Options) -> Jaxpr:
    return walk.insert_proxies(jaxpr, options, *_PROXIES)


def batch_equations(
    default: Rule, axis: AxisData, args: Sequence[Array], dims: Dims, *, call_jaxpr: Jaxpr, **params: Options
) -> Batched:
    """Apply the region's `default` batching rule, with these rules for the top-level equations of `call_jaxpr`."""
    if any(eqn.primitive in (Cond.primitive, While.primitive) for eqn in call_jaxpr.eqns):
        call_jaxpr = _insert_proxies(call_jaxpr, params.get("options", DEFAULTS))
    return default(axis, args, dims, call_jaxpr=call_jaxpr, **params)
