"""Making a call primitive of ours transparent to interpreters that do not know it."""

from collections.abc import Sequence

from jax import Array, core
from jax.experimental.key_reuse._core import (
    KeyReuseSignature,
    dynamic_key_reuse_signature,
    jaxpr_type_signature,
    key_reuse_signatures,
)
from jax.extend.core import set_current_trace

from stagedflow._compat import sparsify
from stagedflow._compat.jaxprs import Aval, Eqn, Params, Primitive, run, trace_flat

transparent_primitives: set[Primitive] = set()


def make_transparent(primitive: Primitive) -> None:
    """Inline the `call_jaxpr` of `primitive` under each interpreter that has no rule for it."""
    transparent_primitives.add(primitive)
    bind_with_trace = primitive.bind_with_trace

    def bind(trace: core.Trace, args: Sequence[Array], avals: Sequence[Aval], params: Params, /) -> Sequence[Array]:
        jaxpr = params["call_jaxpr"]
        if "call" not in params and any(isinstance(const, core.Tracer) for const in jaxpr.consts):
            # A custom derivative has captured a tracer, which as a constant would outlive its trace.
            with set_current_trace(trace):
                open_jaxpr, consts = trace_flat(lambda *xs: run(jaxpr, *xs), jaxpr.in_avals)
                return primitive.bind(*consts, *args, **{**params, "call_jaxpr": open_jaxpr})
        if type(trace).__module__.startswith("jax._src."):
            return bind_with_trace(trace, args, avals, params)
        # A third-party trace, such as jet's or Quax's, gets the equations that it would get from lax.
        with set_current_trace(trace):
            return run(jaxpr, *args)

    primitive.bind_with_trace = bind  # type: ignore[method-assign]
    # These two interpreters read jaxprs, and look each primitive up in a table.
    key_reuse_signatures[primitive] = _get_key_reuse_signature
    sparsify.register_call_primitive(primitive)


@dynamic_key_reuse_signature
def _get_key_reuse_signature(eqn: Eqn) -> KeyReuseSignature:
    return jaxpr_type_signature(eqn.params["call_jaxpr"].jaxpr)
