"""`while_loop`."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from stagedflow._compat.avals import ShapedArray, get_referent, get_varying_axes, is_concrete, typeof
from stagedflow._compat.effects import get_side_effects, writes_refs
from stagedflow._compat.jaxprs import is_ref
from stagedflow._compat.runtime import is_jit_disabled
from stagedflow._ir.counters import get_counter_type
from stagedflow._ir.forwarding import bind_forwarding
from stagedflow._ir.values import make_varying
from stagedflow._ops import python_loops
from stagedflow._ops.arguments import parse_loop_options, parse_static_int, parse_unroll, set_max_steps
from stagedflow._staging.outputs import describe_tree
from stagedflow.extend import (
    Function,
    Staged,
    StagedLoop,
    While,
    call_expansion,
    public,
    require_callable,
    split,
    stage_loop,
)
from stagedflow.extend.trees import Typed
from stagedflow.tree import Structure

T = TypeVar("T")


@public
def while_loop(
    cond_fun: Callable[[T], ArrayLike],
    body_fun: Callable[[T], T],
    init_val: T,
    *,
    max_steps: int | None = None,
    checkpoints: int | None = None,
    unroll: int = 1,
    progress: bool | str = False,
) -> T:
    """Run `val = body_fun(val)` while `cond_fun(val)` is true. It supports reverse-mode differentiation.

    Args:
        cond_fun: Maps the carry to a boolean scalar.
        body_fun: Maps the carry to the next carry.
        init_val: The initial carry.
        max_steps: The maximum number of steps, or None for no limit.
        checkpoints: The maximum number of carries that the gradient stores. The others are rematerialized.
        unroll: The number of steps per iteration.
        progress: True or a label to display a progress bar.

    Returns:
        The final carry.

    Raises:
        TypeError: If the carry input and output differ in structure or type, or `cond_fun` returns no boolean scalar.
    """
    require_callable("while_loop", cond_fun=cond_fun, body_fun=body_fun)
    options = parse_loop_options("while_loop", checkpoints, progress)
    if (unroll := parse_unroll("while_loop", unroll, minimum=1)) == 0:
        raise ValueError(
            "while_loop: unroll=True needs a known number of steps. Pass the number of steps per iteration."
        )
    if unroll != 1:
        options = options._replace(unroll=unroll)
    if max_steps is not None:
        max_steps = parse_static_int("while_loop", "max_steps", max_steps, hint="Test a traced bound in `cond_fun`.")
        options = set_max_steps(options, "while_loop", "max_steps", max_steps, "Pass None for no limit.")
    carry, tree = split(init_val)
    if is_jit_disabled():
        body, carry = Function(body_fun, "while_loop", "body_fun"), python_loops.convert_to_arrays(carry)
        while is_concrete(should_continue := cond_fun(tree.unflatten(carry))):
            if not should_continue or max_steps == 0:
                return tree.unflatten(carry)
            carry = python_loops.update_carry(body, carry, tree, body_fun(tree.unflatten(carry)))
            max_steps = None if max_steps is None else max_steps - 1
    outs, _ = call_expansion("while_loop", _expand, (cond_fun, body_fun, tree, max_steps), carry, options)
    return tree.unflatten(outs)


def _trace_predicate(function: Function, carry: Sequence[Array], tree: Structure) -> Staged:
    staged = function.trace([tree], [typeof(x) for x in carry])
    aval = staged.out_avals[0] if staged.out_tree.root == 0 else None
    if not isinstance(aval, ShapedArray) or aval.shape or aval.dtype != np.bool_:
        raise TypeError(
            f"{function.operation}: {function} must return a boolean scalar, but it returned "
            f"{describe_tree(Typed(staged.out_tree, staged.out_avals))}. "
            "Use a comparison, and reduce an array with `.any()` or `.all()`."
        )
    return staged


def trace_body_and_predicate(
    cond_fun: Function, trace_body: Callable[[list[Array]], StagedLoop], init: list[Array], tree: Structure
) -> tuple[StagedLoop, Staged]:
    """Trace the body and the predicate of a loop, until the varying axes of the carry reach a fixed point."""
    while True:
        body = trace_body(init)
        predicate = _trace_predicate(cond_fun, body.init, tree)
        if not (init := promote_varying_axes(body, get_varying_axes(predicate.out_avals[0]))):
            return body, predicate


def promote_varying_axes(body: StagedLoop, axes: frozenset[Hashable]) -> list[Array]:
    """Return the initial carry with each loop-variant value marked as varying over `axes`, or [] if all already are.

    `axes` are the `shard_map` axes over which the trip count varies.
    """
    carry_count = len(body.init)
    pairs = zip(body.jaxpr.invars[len(body.consts) :][:carry_count], body.jaxpr.outvars[:carry_count], strict=True)
    needs_cast = [old is not new and not axes <= get_varying_axes(old.aval) for old, new in pairs] if axes else []
    return (
        [make_varying(x, axes) if flag else x for x, flag in zip(body.init, needs_cast, strict=True)]
        if any(needs_cast)
        else []
    )


def bind_while(loop: While) -> list[Array]:
    get_ref_ids = lambda values: {id(get_referent(x)) for x in values if is_ref(typeof(x))}
    if not (
        get_side_effects(loop.cond)
        and (writes_refs(loop.cond) or get_ref_ids(loop.cond_consts) & get_ref_ids(loop.consts))
    ):
        return bind_forwarding(loop)

    # JAX's rules assume that the condition writes no Ref and shares none with the body, so the body evaluates it.
    def step(_: Array, *carry: Array) -> list[Array]:
        new_carry = loop.step(*carry)
        return [loop.proceed(*new_carry), *new_carry]

    init = cast(Sequence[Array], loop.carry)
    read_flag = lambda should_continue, *_: should_continue
    return bind_forwarding(While.trace(read_flag, step, [loop.proceed(*init), *init]))[1:]


def _expand(
    cond_fun: Callable[[T], ArrayLike],
    body_fun: Callable[[T], T],
    tree: Structure,
    limit: int | None,
    init: list[Array],
) -> tuple[list[Array], None]:
    trace_body = lambda init: stage_loop(Function(body_fun, "while_loop", "body_fun"), init, structure=tree)
    body, predicate = trace_body_and_predicate(Function(cond_fun, "while_loop", "cond_fun"), trace_body, init, tree)
    loop = While(predicate.jaxpr, predicate.consts, body.jaxpr, body.consts, body.init)
    if limit is None:
        return bind_while(loop), None
    should_continue = lambda remaining, *carry: loop.proceed(*carry) & (remaining > 0)
    step = lambda remaining, *carry: [remaining - 1, *loop.step(*carry)]
    init_carry = [cast(Array, get_counter_type(limit)(limit)), *body.init]
    return bind_while(While.trace(should_continue, step, init_carry, like=loop.body))[1:], None
