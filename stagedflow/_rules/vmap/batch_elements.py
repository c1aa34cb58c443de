"""Evaluating a body on the elements of a batch, and gathering and scattering them."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import get_varying_axes, typeof
from stagedflow._compat.effects import get_used_axis_names
from stagedflow._compat.jaxprs import Aval, Eqn, Jaxpr, Value
from stagedflow._compat.lowering import Target
from stagedflow._compat.runtime import weak_cache
from stagedflow._ir import traits, values
from stagedflow._ir.batch import Batch
from stagedflow._ir.lists import filter_list, merge_lists, split_list
from stagedflow._ir.options import DEFAULTS, Options
from stagedflow._ir.region import run_in_region
from stagedflow._ir.views import Scan

Arrays = Sequence[Array]

NEEDS_SINGLE_CPU = "batch elements are reordered only on a single CPU device"


def _is_independent(eqn: Eqn) -> bool:
    # By its `vmap_method`, a callback that receives the whole batch guarantees the semantics of `vmap`.
    is_separable = traits.get_traits(eqn).is_batch_separable or traits.get_name(eqn) in ("pure_callback", "ffi_call")
    return is_separable and all(map(are_independent, traits.get_subjaxprs(eqn)))


@weak_cache
def are_independent(body: Jaxpr) -> bool:
    """Return whether no batch element of `body` can observe another, so that an inactive one may have any input.

    Reordering them also requires `can_reorder`.
    """
    return not get_used_axis_names(body) and all(map(_is_independent, body.eqns))


def can_reorder(batch: Batch, bodies: Iterable[Jaxpr]) -> bool:
    """Return whether batch elements may be dropped, grouped or reordered, provided that they are on one device."""
    return isinstance(batch.size, int) and not batch.is_sharded and all(map(traits.can_reorder_batch, bodies))


def find_reordering_blocker(batch: Batch, bodies: Iterable[Jaxpr], target: Target) -> str | None:
    if not target.is_unpartitioned_cpu:
        return NEEDS_SINGLE_CPU
    return None if can_reorder(batch, bodies) else "the batch axis is sharded, or the body depends on the whole batch"


def create_indices(batched: Array) -> Array:
    """Return `arange(len(batched))`, with the varying axes of `batched`."""
    return values.make_varying(lax.iota(np.int32, batched.shape[0]), get_varying_axes(typeof(batched)))


def is_empty(batch: Batch) -> bool:
    return isinstance(batch.size, int) and batch.size == 0


def create_zeros(batch: Batch, avals: Sequence[Aval], *args: Array) -> list[Array]:
    """Return zeros of `avals` for each batch element, with the batch axis sharded like that of `args`."""
    return batch.map(lambda *_: list(map(values.zeros, avals)), *args)


def map_jaxpr(batch: Batch, body: Jaxpr, *args: Array) -> list[Array]:
    return batch.map(functools.partial(jaxprs.run, body), *args)


def _reshard_batch_axis(x: Array, mesh_axis: Hashable) -> Array:
    return jax.reshard(x, jax.P(mesh_axis, *typeof(x).sharding.spec[1:]))


def map_sequentially(
    batch: Batch, function: Callable[..., Arrays], *args: Array, options: Options = DEFAULTS
) -> list[Array]:
    """Like `batch.map`, but as a scan over the batch elements, so that effects and Refs need no batching rule."""
    kinds = list(zip(batch.is_batched, (jaxprs.is_ref(typeof(x)) for x in args), strict=True))
    is_scanned = [is_batched and not is_ref for is_batched, is_ref in kinds]
    is_batched_ref = [is_batched and is_ref for is_batched, is_ref in kinds]

    def run_element(_: Arrays, slices: Arrays) -> tuple[Arrays, Arrays]:
        (index,), rows = split_list(slices, 1)
        inputs = merge_lists(is_scanned, rows, filter_list(args, is_scanned, False))
        element_refs = [jax.new_ref(ref[index]) for ref in filter_list(args, is_batched_ref)]
        operands: list[Value] = merge_lists(is_batched_ref, element_refs, filter_list(inputs, is_batched_ref, False))
        outputs = run_in_region(lambda: function(*operands), options=options)
        for ref, element_ref in zip(filter_list(args, is_batched_ref), element_refs, strict=True):
            ref[index] = element_ref[...]
        return [], outputs

    mesh_axis = batch.axis.explicit_mesh_axis
    xs = [_reshard_batch_axis(x, None) if mesh_axis else x for x in filter_list(args, is_scanned)]
    outputs = Scan.trace(run_element, [], [jnp.arange(batch.size), *xs], batch.size).bind()
    return [_reshard_batch_axis(y, mesh_axis) if mesh_axis else y for y in outputs]


def _get_row_dimensions(rank: int) -> tuple[tuple[int, ...], tuple[int], tuple[int]]:
    return tuple(range(1, rank)), (0,), (0,)


def gather_rows(batched: Array, indices: Array) -> Array:
    """Return `batched[indices]`, with `indices` clamped. These functions use lax, which traces faster than `jnp`."""
    dimensions = lax.GatherDimensionNumbers(*_get_row_dimensions(batched.ndim))
    return lax.gather(batched, lax.expand_dims(indices, [1]), dimensions, (1, *batched.shape[1:]), mode="clip")


def scatter_rows(batched: Array, indices: Array, rows: Array) -> Array:
    """Return `batched` with `rows` at `indices`, which must be unique. Those out of bounds are dropped."""
    dimensions = lax.ScatterDimensionNumbers(*_get_row_dimensions(batched.ndim))
    updated = lax.scatter(batched, lax.expand_dims(indices, [1]), rows, dimensions, unique_indices=True, mode="drop")
    return values.cast_like(updated, typeof(batched))


def count_true(mask: Array) -> Array:
    return lax.reduce_sum(lax.convert_element_type(mask, np.int32), [0])
