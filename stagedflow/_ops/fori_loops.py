"""`fori_loop`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from stagedflow._compat.avals import convert_dtype, get_varying_axes, typeof
from stagedflow._compat.jaxprs import Var, replace_fields, trace_equations
from stagedflow._compat.runtime import is_jit_disabled
from stagedflow._ir.forwarding import bind_forwarding
from stagedflow._ir.values import make_varying
from stagedflow._ops import bounds, python_loops
from stagedflow._ops.arguments import parse_loop_options, parse_unroll, set_trip_count
from stagedflow._ops.while_loops import bind_while, promote_varying_axes
from stagedflow.extend import (
    Function,
    Scan,
    StagedLoop,
    While,
    call_expansion,
    public,
    require_callable,
    run,
    split,
    stage_loop,
)
from stagedflow.extend.jaxprs import trace_flat
from stagedflow.tree import Structure

T = TypeVar("T")


@public
def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[Any, T], T],
    init_val: T,
    *,
    unroll: int | bool | None = None,
    step: ArrayLike = 1,
    checkpoints: int | None = None,
    progress: bool | str = False,
) -> T:
    """Run `val = body_fun(i, val)` for each `i` in `range(lower, upper, step)`.

    Args:
        lower: The first value of the counter. It may be traced.
        upper: The exclusive bound of the counter. It may be traced.
        body_fun: Maps the counter and the carry to the next carry.
        init_val: The initial carry.
        unroll: The number of steps per iteration, or True to unroll fully. It requires concrete bounds.
        step: The increment of the counter. It may be negative or traced.
        checkpoints: The maximum number of carries that the gradient stores. The others are rematerialized.
        progress: True or a label to display a progress bar.

    Returns:
        The final carry.

    Raises:
        TypeError: If the carry input and output differ in structure or type.
        ValueError: If `step` is zero, or `unroll` is given with traced bounds.
    """
    require_callable("fori_loop", body_fun=body_fun)
    if bounds.has_traced_float(lower, upper):
        # Count the steps in integers, because adding 1 to a large float may not change it.
        count = bounds.count_float_steps(lower, upper, step)
        float_body = functools.wraps(body_fun, updated=())(
            lambda step_index, value: body_fun(lower + step_index * step, value)
        )
        return fori_loop(0, count, float_body, init_val, unroll=unroll, checkpoints=checkpoints, progress=progress)
    limits = [bounds.parse_bound(name, x) for name, x in (("lower", lower), ("upper", upper), ("step", step))]
    bounds.require_equal_types(lower, upper)
    unroll, options = parse_unroll("fori_loop", unroll), parse_loop_options("fori_loop", checkpoints, progress)
    if type(limits[2]) is int and limits[2] == 0:
        raise ValueError("fori_loop: step must not be zero.")
    carry, tree = split(init_val)
    if all(type(limit) is int for limit in limits):
        indices = range(*limits)
        if is_jit_disabled():
            body, carry = Function(body_fun, "fori_loop", "body_fun"), python_loops.convert_to_arrays(carry)
            for i in indices:
                carry = python_loops.update_carry(body, carry, tree, body_fun(i, tree.unflatten(carry)))
            return tree.unflatten(carry)
        arrays = [bounds.get_initial_index(indices), *carry]
        statics = (body_fun, tree, len(indices), indices.step if len(indices) > 1 else 1, unroll)
        try:
            outs, _ = call_expansion(
                "fori_loop", _expand_static, statics, arrays, set_trip_count(options, len(indices))
            )
        except IndexError:
            if indices:
                raise
            outs = python_loops.convert_to_arrays(carry)  # a body that never runs may index an empty array
        return tree.unflatten(outs)
    if unroll != 1:
        raise ValueError("fori_loop: can only use `unroll` if the loop bounds are statically known. Omit it.")
    endpoints, step = bounds.promote_bounds(lower, upper), limits[2]
    steps = [] if type(step) is int and step == 1 else [step]
    outs, _ = call_expansion("fori_loop", _expand_dynamic, (body_fun, tree), [*carry, *endpoints, *steps], options)
    return tree.unflatten(outs)


def _trace_with_counter(
    body_fun: Callable[..., object], tree: Structure, initial_index: Array, carry: list[Array], step: int | Array = 1
) -> StagedLoop:
    """Trace the body with the counter prepended to its carry. `step` is an integer or a traced scalar."""
    counter_type = typeof(initial_index)
    staged = stage_loop(Function(body_fun, "fori_loop", "body_fun"), carry, structure=tree, before=[counter_type])
    body, steps = staged.jaxpr, [] if isinstance(step, int) else [step]
    step_vars = [Var(typeof(x)) for x in steps]

    def increment(i: Array, *traced_step: Array) -> list[Array]:
        delta = traced_step[0] if traced_step else np.array(step).astype(counter_type.dtype)
        return [lax.add(i, convert_dtype(delta, counter_type.dtype, counter_type.weak_type))]

    eqns, next_counter = trace_equations(increment, [body.invars[len(staged.consts)], *step_vars])
    body = replace_fields(
        body, invars=[*step_vars, *body.invars], outvars=[*next_counter, *body.outvars], eqns=[*body.eqns, *eqns]
    )
    return StagedLoop(body, [*steps, *staged.consts], [initial_index, *staged.init], tree, staged.extra_tree)


def _expand_static(
    body_fun: Callable[..., object], tree: Structure, length: int, step: int, unroll: int, arrays: list[Array]
) -> tuple[list[Array], None]:
    staged = _trace_with_counter(body_fun, tree, arrays[0], arrays[1:], step)
    return bind_forwarding(Scan(staged.jaxpr, staged.consts, staged.init, [], length, unroll=unroll))[1:], None


def _expand_dynamic(body_fun: Callable[..., object], tree: Structure, arrays: list[Array]) -> tuple[list[Array], None]:
    carry, (lower, upper, *step) = arrays[: tree.num_leaves], arrays[tree.num_leaves :]
    axes = frozenset().union(*(get_varying_axes(typeof(x)) for x in (lower, upper, *step)))
    lower, upper = make_varying(lower, axes), make_varying(upper, axes)
    staged = _trace_with_counter(body_fun, tree, lower, carry, *step)
    while init := promote_varying_axes(staged, axes):
        staged = _trace_with_counter(body_fun, tree, lower, init[1:], *step)
    if not step:
        predicate = trace_flat(lambda i, *_: [lax.lt(i, upper)], [typeof(x) for x in staged.init])
        return bind_while(While(*predicate, staged.jaxpr, staged.consts, staged.init))[1:], None
    # The counter may overflow past `upper` on the last step, so a separate countdown terminates the loop.
    run_step = lambda remaining, *rest: [remaining - 1, *run(staged.jaxpr, *staged.consts, *rest)]
    init_carry = [bounds.count_steps(lower, upper, step[0]), *staged.init]
    return bind_while(While.trace(lambda remaining, *_: remaining > 0, run_step, init_carry, like=staged.jaxpr))[
        2:
    ], None
