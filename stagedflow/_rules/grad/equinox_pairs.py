"""Creating a gradient pair from the forward and backward rules of Equinox's checkpointed while loop."""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from stagedflow._compat import jaxprs, proxies
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._ir import dataflow, traits, values
from stagedflow._ir.lists import filter_list, merge_lists
from stagedflow._ir.options import DEFAULTS, Options
from stagedflow._ir.region import call_in_region
from stagedflow._rules.grad.pair_selection import add_pair

Pullback = Callable[[Sequence[proxies.Cotangent]], Sequence[Array]]


@jax.tree_util.register_static
class _StaticResiduals:
    """The residuals that are not arrays."""

    def __init__(self, options: Options, perturbed: Sequence[bool]) -> None:
        self.options, self.perturbed = options, perturbed


def _call_with_pair(call: Jaxpr, *args: Array) -> list[Array]:
    """`call` has one equation, the `custom_vjp_call`."""
    (eqn,) = call.eqns
    (loop,) = traits.get_subjaxprs(eqn)
    is_inexact = list(map(values.is_inexact, call.out_avals))

    def run_forward(*primals: CustomVJPPrimal) -> tuple[list[Array], tuple[_StaticResiduals, Pullback]]:
        inputs, perturbed = [x.value for x in primals], [x.perturbed for x in primals]
        active = set(filter_list(call.invars, perturbed))
        options = add_pair(DEFAULTS, loop, [dataflow.contains_atom(x, active) for x in eqn.invars])

        def run_loop(*active: Array) -> tuple[list[Array], list[Array]]:
            results = jaxprs.run(call, *merge_lists(perturbed, active, filter_list(inputs, perturbed, False)))
            return filter_list(results, is_inexact), filter_list(results, is_inexact, False)

        inexact, pullback, exact = call_in_region(
            lambda: jax.vjp(run_loop, *filter_list(inputs, perturbed), has_aux=True), options
        )
        return merge_lists(is_inexact, inexact, exact), (_StaticResiduals(options, perturbed), pullback)

    def run_backward(
        residuals: tuple[_StaticResiduals, Pullback], cotangents: Sequence[Array]
    ) -> tuple[Array | None, ...]:
        static, pullback = residuals
        output_cts = [
            proxies.Zero(ct.aval) if type(ct) is SymbolicZero else ct for ct in filter_list(cotangents, is_inexact)
        ]
        input_cts = call_in_region(lambda: pullback(output_cts), static.options)
        return tuple(merge_lists(static.perturbed, input_cts, [None] * len(static.perturbed)))

    paired = jax.custom_vjp(lambda *xs: jaxprs.run(loop, *_select_operands(call, xs)))
    paired.defvjp(run_forward, run_backward, symbolic_zeros=True)
    return paired(*args)


def _select_operands(call: Jaxpr, args: Sequence[Array]) -> list[Array]:
    environment = dict(zip(call.invars, args, strict=True))
    return [x.val if isinstance(x, jaxprs.Literal) else environment[x] for x in call.eqns[0].invars]


def bind_with_pair(bind: Callable[..., Sequence[Array]], args: Sequence[Array]) -> list[Array]:
    """Return `bind(*args)`, which calls the `custom_vjp` of the loop, with its rules in paired regions."""
    call, consts = jaxprs.trace_flat(bind, list(map(typeof, args)))
    return _call_with_pair(call, *consts, *args)
