"""`in_axes` and `out_axes`: the scanned axis of each input of a `scan` or `map`, and each output's stacked axis."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from stagedflow._compat.avals import get_slice_aval, typeof
from stagedflow._compat.jaxprs import Size, replace_fields
from stagedflow._ir.lists import filter_list, split_list
from stagedflow._ops.arguments import get_scalar_kind, parse_static_int
from stagedflow._staging.names import describe_value, format_type, get_leaf_names, get_parameter_names
from stagedflow.extend import Function, Jaxpr, Scan
from stagedflow.extend.trees import Typed
from stagedflow.tree import Structure
from stagedflow.tree._match import format_bullets
from stagedflow.tree._prefix import broadcast_to_leaves
from stagedflow.tree._structure import Node, Static

Axes: TypeAlias = object  # an integer or None, or a tree of them

_LIST_HINT = (
    " A list in xs is a container of arrays, not the sequence to iterate over. To iterate over its items, "
    "use `stagedflow.tree.stack(items)` as xs, or `stagedflow.map_items(f, items)`."
)


@dataclasses.dataclass(frozen=True)
class ScanInputs:
    """The `xs` of a loop. `scanned` are sliced along axis 0, and `broadcast` are passed unsliced to every step."""

    scanned: list[Array]
    broadcast: list[Array]
    is_scanned: list[bool]
    length: Size
    step_type: Typed

    def build_scan(self, body: Jaxpr, consts: Sequence[Array], init: Sequence[Array]) -> Scan:
        """Build the scan of a `body` whose inputs are `consts`, the carry and the leaves of `step_type`."""
        if self.broadcast:
            const_vars, carry, x = split_list(body.invars, len(consts), len(init))
            body = replace_fields(
                body,
                invars=[*const_vars, *filter_list(x, self.is_scanned, False), *carry, *filter_list(x, self.is_scanned)],
            )
        return Scan(body, [*consts, *self.broadcast], init, self.scanned, self.length)


def infer_length(
    body: Function,
    xs: Sequence[Array],
    tree: Structure,
    in_axes: Axes,
    length: Size | None,
    is_vectorized: bool = False,
) -> Size:
    """Validate `xs` and return the trip count. The scanned axis may be sharded only if `is_vectorized`."""
    is_scan = body.operation.startswith("scan")

    def make_error(problem: str, leaves: Sequence[int], hint: str) -> ValueError:
        paths, parameter_paths = (
            get_leaf_names(tree, "xs"),
            get_leaf_names(tree, get_parameter_names(body.f, 1 + is_scan)[-1]),
        )
        lines = format_bullets(leaves, lambda i: f"{paths[i]} is {format_type(avals[i])}, for {parameter_paths[i]}")
        has_list = any(isinstance(node, Node) and node.type is list for _, node in tree.walk())
        return ValueError(f"{body.operation}: {problem} for {body}:\n{lines}\n{hint}{_LIST_HINT if has_list else ''}")

    avals = list(map(typeof, xs))
    axes = {
        i: a for i, a in enumerate(_broadcast_axes(body.operation, in_axes, tree, "in_axes", "xs")) if a is not None
    }
    if invalid := [i for i, axis in axes.items() if not -avals[i].ndim <= axis < avals[i].ndim]:
        problem = (
            "no leading axis to scan over" if all(axes[i] == 0 for i in invalid) else "no axis at the index in in_axes"
        )
        raise make_error(
            f"xs has values with {problem}", invalid, "Give them that axis, or broadcast them with in_axes=None."
        )
    sizes = {i: avals[i].shape[axis] for i, axis in axes.items()}
    if length is None and not sizes:
        reject_static_values(body, tree, "xs")
        hint = ", and no `length`. Give either." if is_scan else ". Give xs an array with one row for each step."
        raise ValueError(f"{body.operation}: there are no values to scan over for {body}{hint}")
    trip_count = sizes[min(sizes)] if length is None else length
    if invalid := [i for i, size in sizes.items() if size != trip_count]:
        if length is not None:
            raise make_error(f"length={length} disagrees with the leading axis sizes of xs", invalid, "Omit `length`.")
        problem = "xs has values with different leading axis sizes"
        raise make_error(problem, [min(sizes), *invalid], "Pad or slice them to one size.")
    if not is_vectorized and (invalid := [i for i, axis in axes.items() if avals[i].sharding.spec[axis] is not None]):
        problem = "the scanned axis of xs should be replicated, but is sharded"
        raise make_error(problem, invalid, "Reshard it with `jax.reshard`.")
    return trip_count


def parse_inputs(
    body: Function,
    xs: Sequence[Array],
    tree: Structure,
    in_axes: Axes,
    length: Size | None,
    is_vectorized: bool = False,
) -> ScanInputs:
    length = infer_length(body, xs, tree, in_axes, length, is_vectorized)
    if type(in_axes) is int:  # a range is static, so each step would receive all of it
        reject_static_values(body, tree, "xs", lambda value: type(value) is range and len(value) == length)
    axes = _broadcast_axes(body.operation, in_axes, tree, "in_axes", "xs")
    moved = [jnp.moveaxis(x, axis, 0) if axis else x for x, axis in zip(xs, axes, strict=True)]
    is_scanned = [axis is not None for axis in axes]
    avals = [
        get_slice_aval(length, typeof(x)) if flag else typeof(x) for x, flag in zip(moved, is_scanned, strict=True)
    ]
    return ScanInputs(
        filter_list(moved, is_scanned), filter_list(moved, is_scanned, False), is_scanned, length, Typed(tree, avals)
    )


def reject_static_values(
    body: Function, tree: Structure, name: str, is_rejected: Callable[[object], bool] = lambda _: True
) -> None:
    """Raise `TypeError` if `tree` has a static value that satisfies `is_rejected`."""
    statics = [(path, node.aux) for path, node in tree.walk() if isinstance(node, Node) and node.type is Static]
    if lines := [f"{name}{keystr(path)} is {describe_value(value)}" for path, value in statics if is_rejected(value)]:
        raise TypeError(
            f"{body.operation}: {name} has values that are not arrays, so {body} cannot iterate over them:\n"
            f"{format_bullets(lines)}\nConvert them to arrays of numbers, for example with `jnp.arange` for a range."
        )


def move_output_axes(operation: str, ys: Sequence[Array], tree: Structure, out_axes: Axes) -> list[Array]:
    """Move the stacked axis of each of `ys` to its index in `out_axes`."""
    axes = _broadcast_axes(operation, out_axes, tree, "out_axes", "ys")
    if invalid := [i for i, a in enumerate(axes) if a != 0 and (a is None or not -ys[i].ndim <= a < ys[i].ndim)]:
        paths = get_leaf_names(tree, "ys")
        lines = format_bullets(
            invalid, lambda i: f"{paths[i]} is {format_type(typeof(ys[i]))}, with out_axes {axes[i]}"
        )
        raise ValueError(f"{operation}: out_axes must name an axis of each stacked output:\n{lines}")
    return [jnp.moveaxis(y, 0, axis) if axis else y for y, axis in zip(ys, axes, strict=True)]


def _broadcast_axes(operation: str, prefix: Axes, tree: Structure, name: str, tree_name: str) -> list[int | None]:
    if type(prefix) is int:
        return [prefix] * tree.num_leaves
    try:
        axes = broadcast_to_leaves(prefix, tree, name, tree_name)
    except ValueError as error:
        raise ValueError(f"{operation}: {error}") from None
    if invalid := [i for i, axis in enumerate(axes) if axis is not None and get_scalar_kind(axis) not in ("i", "u")]:
        paths = get_leaf_names(tree, tree_name)
        lines = format_bullets(invalid, lambda i: f"{axes[i]!r}, for {paths[i]}")
        raise TypeError(f"{operation}: {name} must hold integers or None, but it has:\n{lines}")
    return [None if axis is None else parse_static_int(operation, name, axis, minimum=None) for axis in axes]
