"""Call-like primitives: each holds a jaxpr as `call_jaxpr`, and JAX's transformations apply to that jaxpr."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jax import Array
from jax._src.interpreters.partial_eval import JaxprTrace, JaxprTracer
from jax.extend import core

from stagedflow._compat.effects import has_cond_with_refs
from stagedflow._compat.interpreters import make_transparent
from stagedflow._compat.jaxprs import Jaxpr, Primitive
from stagedflow._compat.tables import TABLES, Rule, override_rule
from stagedflow._compat.transforms import AxisData, Batched, Dims, compute_batched_jaxpr
from stagedflow._compat.version import JAX


def create_call_primitive(name: str) -> Primitive:
    """Create a primitive that behaves as its `call_jaxpr`, and keeps its other parameters when transformed."""
    if JAX >= (0, 11):
        primitive = core.create_call_primitive(name)
        TABLES["checkify"][primitive] = TABLES["checkify"][core.primitives.closed_call_p]
    else:
        from stagedflow._compat.calls_0_10 import register_rules

        primitive = Primitive(name)
        register_rules(primitive)
    if JAX < (0, 12):
        override_rule(primitive, "partial_eval", partial(_partial_eval_call, primitive))
    primitive.skip_canonicalization = True
    make_transparent(primitive)
    TABLES["vmap"][primitive] = partial(_batch_call, primitive)
    return primitive


def _partial_eval_call(
    primitive: Primitive, default: Rule, trace: JaxprTrace, *tracers: JaxprTracer, **params: Any
) -> object:
    """A scan hoists invariants by partial evaluation, which must not split a `cond` with Refs or an atomic step."""
    is_atomic = "options" in params and params["options"].is_whole_step and tracers and not tracers[0].is_known()
    if is_atomic or (params["call_jaxpr"].effects and has_cond_with_refs(params["call_jaxpr"].jaxpr)):
        return trace.default_process_primitive(primitive, tracers, params)
    return default(trace, *tracers, **params)


def _batch_call(
    primitive: Primitive, axis: AxisData, args: Sequence[Array], dims: Dims, *, call_jaxpr: Jaxpr, **params: object
) -> Batched:
    jaxpr, out_dims = compute_batched_jaxpr(call_jaxpr, axis, dims)
    return primitive.bind(*args, call_jaxpr=jaxpr, **params), out_dims
