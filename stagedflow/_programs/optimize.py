"""`optimize`: stagedflow's rules and passes for control flow that is written with `jax.lax`."""

import contextvars
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from jax import Array

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Eqn, Jaxpr, Var
from stagedflow._compat.runtime import is_eager, is_jit_disabled, weak_cache
from stagedflow._compat.tracebacks import public
from stagedflow._ir import dataflow, walk
from stagedflow._ir.divergence import fix_varying_axes
from stagedflow._ir.expansion import call_expansion
from stagedflow._ir.region import is_plain_mode, region_p
from stagedflow._ir.views import Cond, view
from stagedflow._programs import floats
from stagedflow._rules import installed
from stagedflow._staging.arrays import is_array
from stagedflow._staging.names import require_callable
from stagedflow._staging.trace import Function
from stagedflow.tree._structure import Structure, partition

P = ParamSpec("P")
T = TypeVar("T")

# Only these are traversed. Other higher-order primitives, such as Pallas kernels, may not support regions.
_TRAVERSED_PRIMITIVES = frozenset(
    {"scan", "while", "cond", "region", "jit", "closed_call", "eval_jaxpr", "remat2", "shard_map"}
    | {"custom_jvp_call", "custom_vjp_call", "custom_linear_solve"}
)


def _wrap_in_region(eqn: Eqn) -> Eqn:
    operands = dataflow.find_free_variables([eqn])
    inner = {var: Var(var.aval) for var in operands}
    rename = lambda atoms: [inner[atom] if type(atom) is Var else atom for atom in atoms]
    inner_outvars = [Var(var.aval) for var in eqn.outvars]
    copy = jaxprs.rebuild_eqn(eqn, eqn.primitive, rename(eqn.invars), inner_outvars, eqn.params)
    body = jaxprs.make_jaxpr(rename(operands), inner_outvars, [copy])
    return jaxprs.rebuild_eqn(eqn, region_p, operands, eqn.outvars, {"call_jaxpr": body})


def _needs_region(eqn: Eqn) -> bool:
    """Return whether `eqn` is control flow that needs an enclosing region for stagedflow's rules to apply."""
    operation = view(eqn)
    return operation is not None and not (isinstance(operation, Cond) and operation.platforms)


@weak_cache
def _insert_regions(jaxpr: Jaxpr, is_region: bool = False) -> Jaxpr | None:
    """Wrap every loop and branch at any depth in a region. Return None if all are already wrapped."""

    def convert(eqn: Eqn) -> Eqn:
        if eqn.primitive.name not in _TRAVERSED_PRIMITIVES:
            return eqn
        inner = walk.map_subjaxprs(eqn, lambda body: _insert_regions(body, eqn.primitive is region_p) or body)
        return _wrap_in_region(inner) if _needs_region(eqn) and not is_region else inner

    changed = walk.map_equations(jaxpr, convert)
    return None if changed is jaxpr else changed


def _split_arguments(
    arguments: Sequence[object], should_trace_float: Callable[[float], bool]
) -> tuple[tuple[Structure, ...], list[Array]]:
    """Python numbers remain static, so that the function can use them as lengths or in an `if`."""
    is_traced = lambda x: (
        should_trace_float(x) if type(x) is float else type(x) not in (bool, int, complex) and is_array(x)
    )
    parts = [partition(argument, is_traced) for argument in arguments]
    return tuple(structure for _, structure in parts), [x for arrays, _ in parts for x in arrays]


# The arguments of the current call, if some of its floats are traced. They must not enter the cache key.
_current_arguments: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("arguments")


def _expand(
    f: Callable[..., object],
    keywords: tuple[str, ...],
    structures: Sequence[Structure],
    traces_floats: bool,
    arrays: list[Array],
) -> tuple[list[Array], Structure]:
    positional_count = len(structures) - len(keywords)
    call = (
        (lambda *args: f(*args[:positional_count], **dict(zip(keywords, args[positional_count:], strict=True))))
        if keywords
        else f
    )
    trace = lambda trees, leaves: Function(call, "optimize", "f").trace(trees, list(map(typeof, leaves)))
    # Install the rules for any `vmap` or `grad` that `f` applies internally.
    with installed.enable_temporarily():
        if traces_floats:
            trace_concrete = lambda: trace(*_split_arguments(_current_arguments.get(), lambda _: False))
            staged = floats.trace_with_abstract_floats(
                (f, *structures), trace_concrete, lambda: trace(structures, arrays)
            )
        else:
            staged = trace(structures, arrays)
    jaxpr = fix_varying_axes(staged.jaxpr)
    return jaxprs.run(_insert_regions(jaxpr) or jaxpr, *staged.consts, *arrays), staged.out_tree


def optimize(f: Callable[P, T]) -> Callable[P, T]:
    """Apply stagedflow's rules and passes to every `jax.lax` loop and branch that `f` calls.

    Args:
        f: The function to optimize. The arrays in its arguments are traced, as by `jax.jit`.

    Returns:
        A function with the signature of `f`. It is compiled when it is called outside `jit`.
    """
    require_callable("optimize", f=f)

    float_history = floats.FloatHistory()

    @functools.wraps(f, updated=())
    def optimized(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_jit_disabled() or is_plain_mode():
            return f(*args, **kwargs)
        arguments, float_indices = (*args, *kwargs.values()), itertools.count()
        structures, arrays = _split_arguments(
            arguments, lambda x: is_eager() and float_history.should_trace(next(float_indices), x)
        )
        statics = (f, tuple(kwargs), structures, float in map(type, arrays))
        token = _current_arguments.set(arguments)
        try:
            # The enclosing region lets the passes reach loops that custom derivative rules create later.
            outs, tree = call_expansion("optimize", _expand, statics, arrays)
        except floats.ConcreteFloatsError:
            float_history.can_be_traced = False
        else:
            return tree.unflatten(outs)
        finally:
            _current_arguments.reset(token)
        return optimized(*args, **kwargs)

    return public(optimized)
