"""Conversion between a list of pytrees and one pytree of stacked arrays."""

import collections
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, tree_util

from stagedflow.tree._leaf_type import LeafType, get_leaf_type, get_number_kind, is_numeric
from stagedflow.tree._match import Difference, format_bullets, match_structures
from stagedflow.tree._structure import Structure, partition, require_argument

# XLA's compile time grows with a program's operand and result count, so long lists are processed in chunks.
CHUNK_SIZE = 64


def stack(items: Iterable[object], axis: int = 0) -> Any:
    """Stack the corresponding arrays of several pytrees.

    Args:
        items: Pytrees with the same structure, shapes, dtypes and static leaves.
        axis: The index of the new axis in the result.

    Returns:
        One pytree of stacked arrays, with the key order and static leaves of the first item.

    Raises:
        ValueError: If `items` is empty, the items differ, or `axis` is out of range.
    """
    leaves, structure = stack_leaves(items)
    _check_axis(axis, leaves, structure, "result")
    return structure.unflatten([jnp.moveaxis(leaf, 0, axis) for leaf in leaves] if axis else leaves)


def unstack(tree: object, axis: int = 0) -> list[Any]:
    """Split the arrays of a pytree along an axis.

    Args:
        tree: A pytree whose arrays have the same size along `axis`.
        axis: The axis to remove.

    Returns:
        One pytree per index along `axis`. They share the static leaves of `tree`.

    Raises:
        ValueError: If `tree` has no arrays, their sizes differ, or `axis` is out of range.
    """
    leaves, structure = partition(tree, is_numeric)
    _check_axis(axis, leaves, structure, "tree")
    return unstack_leaves([jnp.moveaxis(leaf, axis, 0) for leaf in leaves] if axis else leaves, structure)


def stack_leaves(items: Iterable[object]) -> tuple[list[jax.Array], Structure]:
    """Return the arrays of `items` stacked along axis 0, and the structure of the first item."""
    is_list = isinstance(items, Iterable) and not isinstance(items, Mapping | str | jax.Array | np.ndarray)
    require_argument("items", items, is_list, "a list of trees")
    parts = [partition(item, is_numeric) for item in items]
    if not parts:
        raise ValueError("items is empty, so there is no structure to give the result")
    first_leaves, structure = parts[0]
    columns = [[leaf] for leaf in first_leaves]
    types = [(get_leaf_type(leaf), 0) for leaf in first_leaves]  # each column's type, and the item that determined it
    get_paths = functools.cache(structure.paths)
    problems: list[tuple[Difference, int, int]] = []
    for index, (leaves, other_structure) in enumerate(parts[1:], 1):
        matching = match_structures(
            structure,
            other_structure,
            lambda i: str(get_leaf_type(first_leaves[i])),
            lambda i: str(get_leaf_type(leaves[i])),
        )
        problems += [(difference, 0, index) for difference in matching.differences]
        for i, leaf_index in enumerate(matching.indices):
            if leaf_index is None:
                continue
            columns[i].append(leaves[leaf_index])
            (column_type, source), item_type = types[i], get_leaf_type(leaves[leaf_index])
            if _accepts_type(column_type, item_type):
                continue
            if _accepts_type(item_type, column_type):
                types[i] = item_type, index
            else:
                problems.append((Difference(get_paths()[i], "type", str(column_type), str(item_type)), source, index))
    if problems:
        details = format_bullets(problems, lambda p: p[0].describe(f"items[{p[2]}]", f"in items[{p[1]}]", "here"))
        raise ValueError(f"all of items must have the same structure, shapes, dtypes and static values:\n{details}")
    return [
        _stack_column(column, column_type) for column, (column_type, _) in zip(columns, types, strict=True)
    ], structure


def unstack_leaves(leaves: Sequence[jax.Array], structure: Structure) -> list[Any]:
    """Return one tree with `structure` for each index along axis 0 of `leaves`."""
    if not leaves:
        raise ValueError("the tree holds no arrays, so the number of items is unknown")
    _check_axis(0, leaves, structure, "tree")
    sizes = [leaf.shape[0] for leaf in leaves]
    common_size = collections.Counter(sizes).most_common(1)[0][0]
    if outliers := [i for i, size in enumerate(sizes) if size != common_size]:
        paths = structure.paths()
        details = format_bullets(
            [sizes.index(common_size), *outliers], lambda i: f"tree{tree_util.keystr(paths[i])} has size {sizes[i]}"
        )
        raise ValueError(f"all arrays must have the same size along the axis to unstack:\n{details}")
    return [structure.unflatten(row) for row in zip(*map(_unstack_column, leaves), strict=True)]


def _accepts_type(target: LeafType, other: LeafType) -> bool:
    """Return whether `other` promotes to `target`."""
    if target == other:
        return True
    if target.shape != other.shape or not other.weak:
        return False
    target_kind, other_kind = get_number_kind(target.dtype), get_number_kind(other.dtype)
    return target.dtype == other.dtype or (
        target_kind is not None and other_kind is not None and other_kind <= target_kind
    )


def _check_axis(axis: int, leaves: Sequence[jax.Array], structure: Structure, name: str) -> None:
    require_argument("axis", axis, hasattr(axis, "__index__"), "an integer")
    axis = operator.index(axis)
    if invalid := [i for i, leaf in enumerate(leaves) if not -np.ndim(leaf) <= axis < np.ndim(leaf)]:
        paths = structure.paths()
        details = format_bullets(
            invalid, lambda i: f"{name}{tree_util.keystr(paths[i])} has shape {np.shape(leaves[i])}"
        )
        raise ValueError(f"axis {axis} is out of range:\n{details}")


def _stack_column(column: list[jax.Array], column_type: LeafType) -> jax.Array:
    # NumPy needs one transfer and no compilation, but has no weak types to give Python scalars.
    if not column_type.weak and not any(isinstance(leaf, jax.Array) for leaf in column):
        return jnp.asarray(np.array(column, column_type.dtype))
    chunks = [_stack(column[i : i + CHUNK_SIZE]) for i in range(0, len(column), CHUNK_SIZE)]
    while len(chunks) > 1:
        chunks = [_concatenate(chunks[i : i + CHUNK_SIZE]) for i in range(0, len(chunks), CHUNK_SIZE)]
    return chunks[0]


def _unstack_column(leaf: jax.Array) -> list[jax.Array]:
    array, size = jnp.asarray(leaf), leaf.shape[0]
    if size <= CHUNK_SIZE:
        return list(jnp.unstack(array)) if size else []
    return [
        row for start in range(0, size, CHUNK_SIZE) for row in _slice_rows(array, start, min(CHUNK_SIZE, size - start))
    ]


_stack = jax.jit(jnp.stack)
_concatenate = jax.jit(jnp.concatenate)


@functools.partial(jax.jit, static_argnums=2)
def _slice_rows(array: jax.Array, start: int, count: int) -> tuple[jax.Array, ...]:
    return jnp.unstack(lax.dynamic_slice_in_dim(array, start, count))
