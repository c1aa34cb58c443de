"""Proxy primitives, which give a lax equation our rule for one transformation without changing lax's own rules."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
from jax import Array
from jax._src.interpreters.ad import GradAccum as GradAccum
from jax._src.interpreters.partial_eval import DynamicJaxprTrace
from jax.interpreters.ad import UndefinedPrimal as UndefinedPrimal
from jax.interpreters.ad import Zero as Zero

from stagedflow._compat.jaxprs import Aval, Params, Primitive
from stagedflow._compat.tables import TABLES, Rule
from stagedflow._compat.transforms import AxisData, Dims
from stagedflow._compat.version import JAX

Cotangent: TypeAlias = Array | Zero
Linearized = tuple[
    list[Array], list[bool], list[Array], Callable[..., list[Array | None]]
]  # see `create_linearize_rule`


class ProxyPrimitive(Primitive):
    """Takes the parameters of `original`, and `options`. If it is staged untransformed, it reverts to `original`."""

    multiple_results = True
    skip_canonicalization = True

    def __init__(self, original: Primitive) -> None:
        super().__init__(original.name)
        self.original = original
        self.def_effectful_abstract_eval(lambda *avals, options, **params: original.abstract_eval(*avals, **params))

    def bind_with_trace(
        self, trace: jax.core.Trace, args: Sequence[Array], avals: Sequence[Aval], params: Params, /
    ) -> object:
        if isinstance(trace, DynamicJaxprTrace):
            return self.original.bind_with_trace(trace, args, avals, _drop_options(params))
        return trace.process_primitive(self, args, params)


def _drop_options(params: Params) -> Params:
    return {name: value for name, value in params.items() if name != "options"}


def create_vmap_proxy(original: Primitive, rule: Rule) -> ProxyPrimitive:
    """`rule(axis, args, dims, params)` returns the results and their batch axes, or None for lax's rule."""

    default = TABLES["vmap"][original]

    def batch(axis: AxisData, args: Sequence[Array], dims: Dims, **params: object) -> object:
        return rule(axis, args, dims, params) or default(axis, args, dims, **_drop_options(params))

    proxy = ProxyPrimitive(original)
    TABLES["vmap"][proxy] = batch
    return proxy


def create_lax_proxy(original: Primitive) -> ProxyPrimitive:
    """Create a proxy that keeps the current vmap and linearization rules of `original`."""
    proxy, linearize = create_vmap_proxy(original, lambda *_: None), TABLES["linearize"][original]
    TABLES["linearize"][proxy] = lambda *args, **params: linearize(*args, **_drop_options(params))
    return proxy


def create_transpose_proxy(original: Primitive, rule: Rule) -> ProxyPrimitive:
    """`rule(cotangents, args, params)` returns a cotangent or None for each argument."""
    proxy = ProxyPrimitive(original)
    TABLES["plain_transpose"][proxy] = lambda cotangents, *args, **params: rule(cotangents, args, params)
    return proxy


# The tangent map of an equation with a vjp rule. It is only ever transposed.
_tangent_map_p = Primitive("loop_tangents")
_tangent_map_p.multiple_results = True
_tangent_map_p.def_abstract_eval(lambda *_, out_avals, **__: out_avals)
TABLES["plain_transpose"][_tangent_map_p] = lambda cotangents, *args, pull_back, residual_count, **_: [
    *[None] * residual_count,
    *pull_back(args[:residual_count], cotangents),
]


def create_linearize_rule(rule: Rule) -> Rule:
    """`rule(perturbed, args, params)` returns the results, a mask of the perturbed ones, residuals, and a pullback.

    The pullback maps the residuals and the cotangents of the perturbed results to those of the perturbed arguments.
    """

    def linearize(is_vjp: bool, perturbed: Sequence[bool], *args: Array, **params: object) -> object:
        outputs, output_mask, residuals, pull_back = rule(perturbed, args, params)
        avals = [jax.typeof(out).to_tangent_aval() for out in outputs]
        nonzero_avals = tuple(itertools.compress(avals, output_mask))

        def apply_linear_map(residuals: Sequence[Array], *rest: Array) -> list[Array | Zero]:
            tangents = itertools.compress(rest[len(rest) - len(args) :], perturbed)
            map_params = {"pull_back": pull_back, "residual_count": len(residuals), "out_avals": nonzero_avals}
            nonzero = iter(_tangent_map_p.bind(*residuals, *tangents, **map_params))
            return [next(nonzero) if flag else Zero(aval) for aval, flag in zip(avals, output_mask, strict=True)]

        return outputs, output_mask, residuals, *([None] if JAX >= (0, 11) else []), apply_linear_map

    return linearize


def create_vjp_proxy(original: Primitive, rule: Rule) -> ProxyPrimitive:
    proxy = ProxyPrimitive(original)
    TABLES["linearize"][proxy] = create_linearize_rule(rule)
    return proxy


def unwrap_primitive(primitive: Primitive) -> Primitive:
    """From JAX 0.12 on, a primitive in a linear jaxpr may be wrapped."""
    return primitive.prim if type(primitive).__name__ == "VJPNode" else primitive  # type: ignore[attr-defined]
