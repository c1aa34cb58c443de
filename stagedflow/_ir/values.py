"""Small operations on arrays that also work for PRNG keys, in `shard_map` and under explicit sharding."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from stagedflow._compat.avals import (
    attach_current_mesh,
    cast_to_varying,
    convert_dtype,
    create_zeros,
    get_array_type,
    get_stacked_aval,
    get_varying_axes,
    typeof,
)
from stagedflow._compat.jaxprs import Aval, Size
from stagedflow._ir.trait_table import InternalPrimitive


def is_key(aval: Aval) -> bool:
    return jnp.issubdtype(get_array_type(aval).dtype, jax.dtypes.prng_key)


def is_inexact(aval: Aval) -> bool:
    return jnp.issubdtype(get_array_type(aval).dtype, jnp.inexact)


def zeros(aval: Aval, rows: Size | None = None) -> Array:
    """Return an array of zeros.

    Args:
        aval: Its type, which may be a PRNG key type or vary over `shard_map` axes.
        rows: The size of an additional leading axis, or None for no such axis.
    """
    aval = get_array_type(aval if rows is None else get_stacked_aval(rows, aval))
    if not is_key(aval):
        return create_zeros(aval)
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return make_varying(
        jax.random.wrap_key_data(jnp.zeros(data.shape, data.dtype), dtype=aval.dtype), get_varying_axes(aval)
    )


def zeros_like(x: ArrayLike, rows: Size | None = None) -> Array:
    return zeros(typeof(x), rows)


def make_varying(x: ArrayLike, axes: Iterable[Hashable]) -> Array:
    """Cast `x` to varying along the `shard_map` `axes`."""
    return cast_to_varying(x, tuple(frozenset(axes) - get_varying_axes(typeof(x))))


def cast_like(x: ArrayLike, aval: Aval) -> Array:
    """Cast `x` to the weak type and the varying axes of `aval`."""
    aval = get_array_type(aval)
    if typeof(x).weak_type != aval.weak_type:
        x = convert_dtype(x, aval.dtype, aval.weak_type)
    return make_varying(x, get_varying_axes(aval))


def get_row(rows: Array, i: ArrayLike) -> Array:
    return lax.dynamic_index_in_dim(rows, i, keepdims=False, allow_negative_indices=False)


def set_row(rows: Array, i: ArrayLike, row: Array) -> Array:
    return lax.dynamic_update_index_in_dim(rows, row, i, 0, allow_negative_indices=False)


def _broadcast_leading(x: ArrayLike, shape: Sequence[Size]) -> Array:
    return lax.broadcast_in_dim(x, shape, range(typeof(x).ndim))


def select(mask: ArrayLike, on_true: Array, on_false: ArrayLike) -> Array:
    """Like `jnp.where`, but `mask` is aligned with the leading axes."""
    if typeof(on_true).dtype == jax.dtypes.float0:
        return on_true
    avals = list(map(typeof, (on_true, on_false, mask)))
    if avals[0].dtype == avals[1].dtype and not any(is_key(aval) or any(aval.sharding.spec) for aval in avals):
        shape = lax.broadcast_shapes(avals[0].shape, avals[1].shape)  # lax traces much faster than `jnp`
        if shape[: avals[2].ndim] == avals[2].shape:
            return lax.select(*(_broadcast_leading(x, shape) for x in (mask, on_true, on_false)))
    rank = max(avals[0].ndim, avals[1].ndim)
    return jnp.where(lax.expand_dims(mask, range(avals[2].ndim, rank)), on_true, on_false)


def extract_row(one_hot: Array, rows: Array) -> Array:
    """Return the row that `one_hot` marks. It is computed as a sum, so that sharded `rows` are not all-gathered."""
    return apply_to_bits(lambda x: lax.reduce_sum(select(one_hot, x, np.zeros((), x.dtype)), [0]), rows)


def apply_to_bits(f: Callable[[Array], Array], x: Array) -> Array:
    """Return `f(x)` for an `f` that only moves elements, but accepts neither PRNG keys nor booleans."""
    aval = typeof(x)
    if is_key(aval):
        return jax.random.wrap_key_data(f(jax.random.key_data(x)), dtype=aval.dtype)
    return f(x.astype(np.int32)).astype(bool) if aval.dtype == bool else f(x)


def stop_gradient_linear(x: Array) -> Array:
    """Like `stop_gradient`, but it is also transposable, and then returns a zero cotangent."""
    return constant_p.bind(x)


def stop_gradient_unless(keep: jax.Array, x: jax.Array) -> jax.Array:
    """Return `x`, with a zero derivative unless `keep`."""
    return cast_like(select(keep, x, stop_gradient_linear(x)), typeof(x)) if is_inexact(typeof(x)) else x


constant_p = InternalPrimitive("constant")
constant_p.def_impl(lambda x: x)
constant_p.def_abstract_eval(lambda x: x)
ad.primitive_jvps[constant_p] = lambda xs, _: (stop_gradient_linear(*xs), ad.Zero(typeof(*xs).to_tangent_aval()))
ad.primitive_transposes[constant_p] = lambda cotangent, x: [None]
batching.defvectorized(constant_p)
mlir.register_lowering(constant_p, lambda ctx, x: [x])


undefined_p = InternalPrimitive("undefined")
undefined_p.def_impl(lambda *, aval: zeros(aval))
undefined_p.def_abstract_eval(lambda *, aval: aval)
mlir.register_lowering(undefined_p, mlir.lower_fun(undefined_p.impl, multiple_results=False))


def allocate_rows(row: Aval, count: int) -> Array:
    """Return `count` rows of type `row`, which must be written before they are read. Outside a kernel they are 0."""
    row = get_array_type(row)
    is_plain = isinstance(row.dtype, np.dtype) and row.dtype != jax.dtypes.float0 and not any(row.sharding.spec)
    if not is_plain or jax.config.jax_debug_nans or jax.config.jax_debug_infs:
        return zeros(row, count)
    return undefined_p.bind(aval=get_stacked_aval(count, attach_current_mesh(row)))
