"""Intercepting calls of a `jax.custom_vjp`."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

from jax import Array
from jax.core import Trace
from jax.extend.core import set_current_trace, take_current_trace
from jax.extend.core.primitives import custom_vjp_call_p
from jax.extend.linear_util import StoreException, WrappedFun

from stagedflow._compat.jaxprs import Aval, Params
from stagedflow._compat.version import JAX

Bind = Callable[..., Sequence[Array]]


def intercept_custom_vjp(
    is_intercepted: Callable[[object], bool], rule: Callable[[Bind, Sequence[Array]], Sequence[Array]]
) -> Callable[[], None]:
    """Redirect each call of a `jax.custom_vjp` whose function `is_intercepted` to `rule(bind, args)`.

    `bind(*args)` makes the original call, at most once. Returns a function that removes the interception.
    """
    bind_with_trace = custom_vjp_call_p.bind_with_trace

    def intercept_call(trace: Trace, args: Sequence[Array], avals: Sequence[Aval], params: Params, /) -> object:
        primal_function = params["subfuns"][0]
        if not is_intercepted(primal_function.f):
            return bind_with_trace(trace, args, avals, params)

        def bind(*inputs: Array) -> Sequence[Array]:
            with take_current_trace() as current_trace:
                return bind_with_trace(current_trace, inputs, avals, params)

        with set_current_trace(trace):
            results = rule(bind, args)
        if JAX < (0, 12):
            _discard_duplicate_output_tree(primal_function, params["out_trees"])
        return results

    custom_vjp_call_p.bind_with_trace = intercept_call  # type: ignore[method-assign]
    return partial(delattr, custom_vjp_call_p, "bind_with_trace")


def _discard_duplicate_output_tree(primal_function: WrappedFun, get_forward_trees: Callable[[], object]) -> None:
    """The caller expects an output tree from the primal function or the forward rule, but a `rule` may trace both."""
    with contextlib.suppress(StoreException):
        get_forward_trees()
        for store in filter(None, primal_function.stores):
            store.reset()
