"""Replacements for the elementwise primitives whose generic lowering in JAX is inaccurate.

XLA has its own code for these on each platform, so the generic expansion is not what runs outside a loop.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from stagedflow._compat.tables import TABLES
from stagedflow._compiler.frontend.library.custom_operations import bind_operation
from stagedflow._compiler.frontend.library.subnormals import SCALE, SCALE_EXPONENT

# Binding a replaced primitive again would recurse, so this proxy primitive emits its generic lowering.
_generic_call_p = Primitive("stagedflow_generic_call")
_generic_call_p.def_abstract_eval(lambda x, **params: x)


def _lower_generic_call(
    ctx: mlir.LoweringRuleContext, x: ir.Value, *, original: Primitive, **params: object
) -> Sequence[ir.Value]:
    return TABLES["lowering"][original].rule(ctx, x, **params)  # type: ignore[attr-defined]


mlir.register_lowering(_generic_call_p, _lower_generic_call)


def _call_library(primitive: Primitive, x: jax.Array, **params: object) -> jax.Array:
    """Call the function of `elementary.FUNCTIONS` with the name of `primitive`, for real `x` and default accuracy."""
    if x.dtype.kind == "c" or params.get("accuracy") is not None:
        return _generic_call_p.bind(x, original=primitive, **params)
    return bind_operation(primitive.name, [x], [jax.typeof(x)])[0]


def _call_logistic(x: jax.Array, **params: object) -> jax.Array:
    # XLA rounds each step of JAX's expansion to a 16-bit type, whereas the library would round once.
    if x.dtype.itemsize < 4:
        return _generic_call_p.bind(x, original=lax.logistic_p, **params)
    return _call_library(lax.logistic_p, x, **params)


def _call_with_normal_operand(
    primitive: Primitive, unscale: Callable[[jax.Array], jax.Array], x: jax.Array
) -> jax.Array:
    """Scale a subnormal `x` by `SCALE`, because the generic lowering of `primitive` treats it as the pole at zero."""
    promoted = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    is_subnormal = lax.abs(promoted) < np.finfo(promoted.dtype).tiny
    result = _generic_call_p.bind(lax.select(is_subnormal, promoted * SCALE, promoted), original=primitive)
    return lax.select(is_subnormal, unscale(result), result).astype(x.dtype)


# JAX 0.10 has no `log2_p`.
_LIBRARY_PRIMITIVES = [lax.sinh_p, lax.cosh_p, lax.asin_p, lax.acos_p, lax.exp2_p, getattr(lax, "log2_p", None)]

ELEMENTWISE_REPLACEMENTS: dict[Primitive, Callable[..., jax.Array]] = {
    **{primitive: partial(_call_library, primitive) for primitive in _LIBRARY_PRIMITIVES if primitive},
    lax.logistic_p: _call_logistic,
    # Near zero, lgamma(x) is -log|x| and digamma(x) is -1 / x.
    lax.lgamma_p: partial(_call_with_normal_operand, lax.lgamma_p, lambda y: y + SCALE_EXPONENT * math.log(2)),
    lax.digamma_p: partial(_call_with_normal_operand, lax.digamma_p, lambda y: y * SCALE),
}
