"""The rules of a call primitive on JAX 0.10, which has no `create_call_primitive`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import jax
from jax import Array, tree_util
from jax._src.checkify import checkify_jaxpr
from jax._src.interpreters.ad import linearize_jaxpr, project_accums
from jax._src.interpreters.partial_eval import JaxprTrace, partial_eval_jaxpr_nounits_fwd
from jax._src.pjit import _transpose_jaxpr_fancy
from jax._src.state.discharge import discharge_state
from jax.extend.core.primitives import closed_call_p
from jax.interpreters import mlir
from jax.interpreters.ad import Zero, instantiate_zeros
from jax.interpreters.partial_eval import JaxprTracer, partial_eval_jaxpr_custom_rules

from stagedflow._compat.jaxprs import Aval, Jaxpr, Primitive, is_ref, prune, run
from stagedflow._compat.tables import TABLES
from stagedflow._compat.transforms import compute_jvp_jaxpr

Arrays = Sequence[Array]


def register_rules(primitive: Primitive) -> None:
    primitive.multiple_results = True
    primitive.def_impl(_run_call)
    primitive.to_lojax = _run_call  # type: ignore[method-assign]
    primitive.def_effectful_abstract_eval(
        lambda *_, call_jaxpr, **__: closed_call_p.abstract_eval(call_jaxpr=call_jaxpr)
    )
    mlir.register_lowering(primitive, mlir.lower_fun(primitive.impl))
    TABLES["jvp"][primitive] = partial(_jvp_call, primitive)
    TABLES["linearize"][primitive] = partial(_linearize_call, primitive)
    TABLES["transpose"][primitive] = partial(_transpose_call, primitive)
    TABLES["partial_eval"][primitive] = partial(_partial_eval_call, primitive)
    partial_eval_jaxpr_custom_rules[primitive] = partial_eval_jaxpr_custom_rules[closed_call_p]
    TABLES["dce"][primitive] = TABLES["dce"][closed_call_p]
    TABLES["discharge"][primitive] = partial(_discharge_call, primitive)
    TABLES["checkify"][primitive] = lambda error, enabled, *args, call_jaxpr, **_: checkify_jaxpr(
        call_jaxpr, enabled, error, *args
    )


def _run_call(*args: Array, call_jaxpr: Jaxpr, **_: object) -> list[Array]:
    return run(call_jaxpr, *args)


def _insert_zeros(jaxpr: Jaxpr, nonzero: Sequence[bool], tangents: Arrays) -> list[Array | Zero]:
    remaining = iter(tangents)
    return [
        next(remaining) if flag else Zero(aval.to_tangent_aval())
        for aval, flag in zip(jaxpr.out_avals, nonzero, strict=True)
    ]


def _insert_forwarded(sources: Sequence[int | None], inputs: Arrays, computed: Arrays) -> list[Array]:
    remaining = iter(computed)
    return [next(remaining) if source is None else inputs[source] for source in sources]


def _jvp_call(
    primitive: Primitive, primals: Arrays, tangents: Arrays, *, call_jaxpr: Jaxpr, **params: object
) -> object:
    jaxpr, nonzero = compute_jvp_jaxpr(call_jaxpr, [type(t) is not Zero for t in tangents])
    outputs = primitive.bind(*primals, *(t for t in tangents if type(t) is not Zero), call_jaxpr=jaxpr, **params)
    return outputs[: len(nonzero)], _insert_zeros(call_jaxpr, nonzero, outputs[len(nonzero) :])


def _linearize_call(
    primitive: Primitive, is_vjp: bool, nonzero_in: Sequence[bool], *primals: Array, call_jaxpr: Jaxpr, **params: object
) -> object:
    forward, _, nonzero, sources, linear = linearize_jaxpr(call_jaxpr, nonzero_in, is_vjp=is_vjp)
    outputs = primitive.bind(*primals, call_jaxpr=forward, **params)

    def apply_linear_map(residuals: Arrays, *tangents: Array) -> list[Array | Zero]:
        nonzero_tangents = [instantiate_zeros(t) for t, flag in zip(tangents, nonzero_in, strict=True) if flag]
        return _insert_zeros(
            call_jaxpr, nonzero, primitive.bind(*residuals, *nonzero_tangents, call_jaxpr=linear, **params)
        )

    residuals = _insert_forwarded(sources, [*call_jaxpr.consts, *primals], outputs[len(nonzero) :])
    return outputs[: len(nonzero)], nonzero, residuals, apply_linear_map


def _transpose_call(primitive: Primitive, cotangents: Arrays, *args: Any, call_jaxpr: Jaxpr, **params: object) -> None:
    # This version's scan mistypes a symbolic zero for a stacked result, so such results are removed.
    used = [type(cotangent) is not Zero for cotangent in cotangents]
    if not all(used):
        call_jaxpr, cotangents = (
            prune(call_jaxpr, used)[0],
            [ct for ct, flag in zip(cotangents, used, strict=True) if flag],
        )
    known, specs = project_accums(args)
    inputs, in_tree = tree_util.tree_flatten((known, cotangents))
    jaxpr, out_tree = _transpose_jaxpr_fancy(call_jaxpr, in_tree, tuple(map(jax.typeof, inputs)), specs)
    input_cts = out_tree.unflatten(primitive.bind(*inputs, call_jaxpr=jaxpr, **params))
    for arg, cotangent in zip(args, input_cts, strict=True):
        if cotangent is not None:
            arg.accum(cotangent)


def _partial_eval_call(
    primitive: Primitive, trace: JaxprTrace, *tracers: JaxprTracer, call_jaxpr: Jaxpr, **params: object
) -> object:
    unknown_in = [not tracer.is_known() for tracer in tracers]
    known_jaxpr, unknown_jaxpr, unknown, residual_avals, sources = partial_eval_jaxpr_nounits_fwd(
        call_jaxpr, unknown_in, False
    )
    known = [cast(Array, tracer.pval.get_known()) for tracer in tracers if tracer.is_known()]
    outputs = primitive.bind(*known, call_jaxpr=known_jaxpr, **params)
    residuals = _insert_forwarded(sources, [*call_jaxpr.consts, *known], outputs[len(outputs) - len(residual_avals) :])
    inputs = [*map(trace.new_instantiated_const, residuals), *(t for t in tracers if not t.is_known())]
    unknown_outputs = trace.default_process_primitive(primitive, inputs, {**params, "call_jaxpr": unknown_jaxpr})
    results = iter(outputs), iter(unknown_outputs)
    return [next(results[is_unknown]) for is_unknown in unknown]


def _discharge_call(
    primitive: Primitive,
    in_avals: Sequence[Aval],
    out_avals: Sequence[Aval],
    *args: Array,
    call_jaxpr: Jaxpr,
    **params: object,
) -> object:
    outputs = primitive.bind(*args, call_jaxpr=discharge_state(call_jaxpr), **params)
    final_values = iter(outputs[len(out_avals) :])
    return [next(final_values) if is_ref(aval) else None for aval in in_avals], outputs[: len(out_avals)]
