"""`map` and `map_items`."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from stagedflow._compat.runtime import is_jit_disabled
from stagedflow._ir.forwarding import bind_forwarding
from stagedflow._ir.lists import merge_lists
from stagedflow._ir.options import DEFAULTS
from stagedflow._ops import python_loops
from stagedflow._ops.arguments import parse_loop_options, parse_static_int, set_trip_count
from stagedflow._ops.axes import Axes, ScanInputs, infer_length, move_output_axes, parse_inputs
from stagedflow.extend import Function, Scan, Staged, call_expansion, public, require_callable, run, split
from stagedflow.tree import Structure
from stagedflow.tree._stack import stack_leaves, unstack_leaves

X = TypeVar("X")
Y = TypeVar("Y")


@public
def map(
    f: Callable[[X], Y],
    xs: X,
    *,
    batch_size: int | None = None,
    in_axes: Axes = 0,
    out_axes: Axes = 0,
    progress: bool | str = False,
) -> Y:
    """Apply `f` to each slice of `xs` and stack the results.

    Args:
        f: The function to apply.
        xs: A pytree of arrays that have the same size along their mapped axes.
        batch_size: The number of slices to vectorize per step. None means one, and 0 means all.
        in_axes: A tree prefix of `xs` with the axis to map over, or None to broadcast an input.
        out_axes: A tree prefix of the result with the axis to stack along.
        progress: True or a label to display a progress bar.

    Returns:
        The stacked results of `f`.

    Raises:
        ValueError: If the mapped axes are missing or differ in size.
    """
    require_callable("map", f=f)
    batch_size = None if batch_size is None else parse_static_int("map", "batch_size", batch_size)
    arrays, x_tree = split(xs)
    options, body = parse_loop_options("map", None, progress), Function(f, "map", "f")
    if options is not DEFAULTS:
        options = set_trip_count(
            options, infer_length(body, arrays, x_tree, in_axes, None, is_vectorized=batch_size == 0)
        )
    if is_jit_disabled() and batch_size is None:
        inputs = parse_inputs(body, arrays, x_tree, in_axes, None)
        if result := python_loops.run_scan(body, lambda _, x: ((), f(x)), (), inputs, out_axes):
            return result[1]
    ys, y_tree = call_expansion("map", _expand, ("map", f, x_tree, batch_size, in_axes, out_axes), arrays, options)
    return y_tree.unflatten(ys)


@public
def map_items(f: Callable[[X], Y], items: Iterable[X]) -> list[Y]:
    """Compute `[f(item) for item in items]` with one vectorized call.

    Args:
        f: The function to apply.
        items: Pytrees with the same structure, shapes, dtypes and static leaves.

    Returns:
        The result for each item.

    Raises:
        ValueError: If the items differ in structure or type.
    """
    require_callable("map_items", f=f)
    items = list(items) if isinstance(items, Iterable) and not isinstance(items, Mapping | str) else items
    if isinstance(items, list) and not (items and split(items[0])[0]):
        return [f(item) for item in items]  # no arrays to vectorize over
    try:
        arrays, x_tree = stack_leaves(items)
    except (TypeError, ValueError) as error:
        raise type(error)(f"map_items: {error}") from None
    ys, y_tree = call_expansion("map_items", _expand, ("map_items", f, x_tree, 0, 0, 0), arrays)
    return unstack_leaves(ys, y_tree) if ys else [y_tree.unflatten([]) for _ in items]


def _expand(
    operation: str,
    f: Callable[..., object],
    x_tree: Structure,
    batch_size: int | None,
    in_axes: Axes,
    out_axes: Axes,
    arrays: list[Array],
) -> tuple[list[Array], Structure]:
    body = Function(f, operation, "f")
    inputs = parse_inputs(body, arrays, x_tree, in_axes, None, is_vectorized=batch_size == 0)
    staged = body.trace([x_tree], inputs.step_type.avals)
    if batch_size is None:
        ys = bind_forwarding(inputs.build_scan(staged.jaxpr, staged.consts, []))
    else:
        ys = _map_in_batches(staged, inputs, batch_size)
    return move_output_axes(operation, ys, staged.out_tree, out_axes), staged.out_tree


def _map_in_batches(staged: Staged, inputs: ScanInputs, batch_size: int) -> list[Array]:
    run_batch = jax.vmap(
        lambda x: run(staged.jaxpr, *staged.consts, *merge_lists(inputs.is_scanned, x, inputs.broadcast))
    )
    batch_count, remainder = divmod(inputs.length, batch_size) if batch_size else (0, 0)
    if batch_count == 0:
        return run_batch(inputs.scanned)
    end = batch_count * batch_size
    batches = [x[:end].reshape(batch_count, batch_size, *x.shape[1:]) for x in inputs.scanned]
    ys = [
        y.reshape(end, *y.shape[2:])
        for y in Scan.trace(lambda _, x: ([], run_batch(x)), [], batches, batch_count).bind()
    ]
    if remainder == 0:
        return ys
    return [jnp.concatenate(parts) for parts in zip(ys, run_batch([x[end:] for x in inputs.scanned]), strict=True)]
