"""`scan`, and `scan_while`, which is a scan with a condition."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from stagedflow._compat.avals import get_varying_axes, is_concrete, typeof
from stagedflow._compat.jaxprs import Size, is_ref
from stagedflow._compat.runtime import is_eager, is_jit_disabled
from stagedflow._ir.forwarding import bind_forwarding
from stagedflow._ir.lists import split_list
from stagedflow._ir.options import DEFAULTS
from stagedflow._ir.scan_as_while import scan_as_while
from stagedflow._ir.values import make_varying
from stagedflow._ops import masks, python_loops
from stagedflow._ops.arguments import parse_loop_options, parse_static_int, parse_unroll, set_max_steps, set_trip_count
from stagedflow._ops.axes import Axes, infer_length, move_output_axes, parse_inputs
from stagedflow._ops.while_loops import bind_while, trace_body_and_predicate
from stagedflow.extend import Function, call_expansion, public, require_callable, run, split, stage_loop
from stagedflow.tree import Structure

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")
_TRACED_LENGTH_HINT = "For a number of steps that is not known while tracing, use `fori_loop` or `while_loop`."


@public
def scan(
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    where: ArrayLike | Sequence[bool] | None = None,
    in_axes: Axes = 0,
    out_axes: Axes = 0,
    checkpoints: int | None = None,
    progress: bool | str = False,
) -> tuple[Carry, Y]:
    """Run `carry, y = f(carry, x)` for each slice `x` of `xs`.

    Args:
        f: Maps the carry and a slice of `xs` to the next carry and an output.
        init: The initial carry.
        xs: A pytree of arrays that have the same size along their scanned axes.
        length: The number of steps. It is required if neither `xs` nor `where` determines it.
        reverse: Whether to iterate from the last slice to the first.
        unroll: The number of steps per iteration, or True to unroll fully.
        _split_transpose: Ignored. `jax.lax.scan` has this parameter.
        where: One flag per step. A step whose flag is false keeps the carry and outputs zeros.
        in_axes: A tree prefix of `xs` with the axis to scan over, or None to broadcast an input.
        out_axes: A tree prefix of `y` with the axis to stack along.
        checkpoints: The maximum number of carries that the gradient stores. The others are rematerialized.
        progress: True or a label to display a progress bar.

    Returns:
        The final carry and the stacked outputs.

    Raises:
        TypeError: If the carry input and output differ in structure or type.
        ValueError: If the scanned axes are missing or differ in size.
    """
    require_callable("scan", f=f)
    length = None if length is None else parse_static_int("scan", "length", length, hint=_TRACED_LENGTH_HINT)
    unroll, options = parse_unroll("scan", unroll), parse_loop_options("scan", checkpoints, progress)
    body, (carry, tree), (arrays, x_tree) = Function(f, "scan", "f"), split(init), split(xs)
    mask = [] if where is None else [masks.parse_mask(where)]
    if mask and length is None and (not arrays or in_axes is None):
        length = mask[0].shape[0]
    if options is not DEFAULTS:
        options = set_trip_count(options, infer_length(body, arrays, x_tree, in_axes, length))
    if is_jit_disabled() and all(map(is_concrete, mask)):
        inputs = parse_inputs(body, arrays, x_tree, in_axes, length)
        if result := python_loops.run_scan(body, f, init, inputs, out_axes, reverse, mask[0] if mask else None):
            return result[:2]
    statics = (f, None, tree, x_tree, length, (in_axes, out_axes), bool(reverse), unroll)
    outs, y_tree = call_expansion("scan", _expand, statics, [*carry, *arrays, *mask], options)
    return tree.unflatten(outs[: len(carry)]), y_tree.unflatten(outs[len(carry) :])


@public
def scan_while(
    cond_fun: Callable[[Carry], ArrayLike],
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    *,
    in_axes: Axes = 0,
    out_axes: Axes = 0,
    checkpoints: int | None = None,
    progress: bool | str = False,
) -> tuple[Carry, Y, Array]:
    """Run a `scan` that stops as soon as `cond_fun(carry)` is false.

    Args:
        cond_fun: Maps the carry to a boolean scalar. It is evaluated before each step.
        f: Maps the carry and a slice of `xs` to the next carry and an output.
        init: The initial carry.
        xs: A pytree of arrays that have the same size along their scanned axes.
        length: The maximum number of steps. It is required if `xs` does not determine it.
        in_axes: A tree prefix of `xs` with the axis to scan over, or None to broadcast an input.
        out_axes: A tree prefix of `y` with the axis to stack along.
        checkpoints: The maximum number of carries that the gradient stores. The others are rematerialized.
        progress: True or a label to display a progress bar.

    Returns:
        The final carry, the stacked outputs and the number of steps that ran. The remaining outputs are zero.

    Raises:
        TypeError: If the carry input and output differ in structure or type.
        ValueError: If the scanned axes are missing or differ in size.
    """
    require_callable("scan_while", cond_fun=cond_fun, f=f)
    length = None if length is None else parse_static_int("scan_while", "length", length, hint=_TRACED_LENGTH_HINT)
    body, (carry, tree), (arrays, x_tree) = Function(f, "scan_while", "f"), split(init), split(xs)
    options = parse_loop_options("scan_while", checkpoints, progress)
    length = infer_length(body, arrays, x_tree, in_axes, length)
    if isinstance(length, int):
        options = set_max_steps(options, "scan_while", "length", length, "Use `while_loop`.")
    if is_jit_disabled() and is_eager():  # under a transformation, any step could make the condition a tracer
        inputs = parse_inputs(body, arrays, x_tree, in_axes, length)
        if result := python_loops.run_scan(body, f, init, inputs, out_axes, predicate=cond_fun):
            return result
    statics = (f, cond_fun, tree, x_tree, length, (in_axes, out_axes), False, 1)
    (step_count, *outs), y_tree = call_expansion("scan_while", _expand, statics, [*carry, *arrays], options)
    return tree.unflatten(outs[: len(carry)]), y_tree.unflatten(outs[len(carry) :]), step_count


def _expand(
    f: Callable[..., object],
    cond_fun: Callable[..., ArrayLike] | None,
    tree: Structure,
    x_tree: Structure,
    length: Size | None,
    axes: tuple[Axes, Axes],
    reverse: bool,
    unroll: int,
    arrays: list[Array],
) -> tuple[list[Array], Structure]:
    """Return the carry and the ys, preceded by the step count if there is a `cond_fun`."""
    body = Function(f, "scan" if cond_fun is None else "scan_while", "f")
    init, xs, mask = split_list(arrays, tree.num_leaves, x_tree.num_leaves)
    inputs = parse_inputs(body, xs, x_tree, axes[0], length)
    trace_body = lambda init: stage_loop(body, init, inputs.step_type, structure=tree, returns_pair=True)
    if cond_fun is None:
        staged = trace_body([make_varying(x, get_varying_axes(typeof(*mask))) for x in init] if mask else init)
        loop = inputs.build_scan(staged.jaxpr, staged.consts, staged.init).replace(reverse=reverse, unroll=unroll)
        outs = bind_forwarding(masks.apply_mask(loop, *mask) if mask else loop)
    else:
        while True:
            staged, predicate = trace_body_and_predicate(
                Function(cond_fun, "scan_while", "cond_fun"), trace_body, init, tree
            )
            # The step index varies over the predicate's `shard_map` axes, and therefore so does each slice of `xs`.
            mesh_axes = get_varying_axes(predicate.out_avals[0])
            needs_cast = [
                flag and not is_ref(typeof(x)) and not mesh_axes <= get_varying_axes(typeof(x))
                for x, flag in zip(xs, inputs.is_scanned, strict=True)
            ]
            if not any(needs_cast):
                break
            xs = [make_varying(x, mesh_axes) if flag else x for x, flag in zip(xs, needs_cast, strict=True)]
            inputs = parse_inputs(body, xs, x_tree, axes[0], length)
        loop = inputs.build_scan(staged.jaxpr, staged.consts, staged.init)
        should_continue = lambda has_more, *carry: has_more & run(predicate.jaxpr, *predicate.consts, *carry)[0]
        if isinstance(length, int) and length == 0:
            outs = [jnp.zeros((), np.int32), *loop.bind()]
        else:
            outs = bind_while(scan_as_while(loop, should_continue, mesh_axes))
    rest, ys = split_list(outs, len(outs) - len(loop.ys))
    return [*rest, *move_output_axes(body.operation, ys, staged.extra_tree, axes[1])], staged.extra_tree
