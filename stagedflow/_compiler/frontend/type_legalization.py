"""A kernel's operands and results are arrays of real numbers. Keys and complex arrays pass as their components."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Aval, Jaxpr

T = TypeVar("T")


def _is_key(aval: Aval) -> bool:
    return jnp.issubdtype(get_array_type(aval).dtype, jax.dtypes.prng_key)


def count_components(aval: Aval) -> int:
    dtype = get_array_type(aval).dtype
    return 0 if dtype == jax.dtypes.float0 else 2 if jnp.issubdtype(dtype, jnp.complexfloating) else 1


def repeat_for_components(jaxpr: Jaxpr, items: Sequence[T]) -> list[T]:
    """Given an item for each input and then each output of `jaxpr`, return one for each of their components."""
    avals = (*jaxpr.in_avals, *jaxpr.out_avals)
    return [item for aval, item in zip(avals, items, strict=True) for _ in range(count_components(aval))]


def split_components(*arrays: jax.Array) -> list[jax.Array]:
    def split(x: jax.Array) -> list[jax.Array]:
        if _is_key(aval := jax.typeof(x)):
            return [jax.random.key_data(x)]
        return [lax.real(x), lax.imag(x)] if count_components(aval) == 2 else [x] * count_components(aval)

    return [component for x in arrays for component in split(x)]


def join_components(avals: Sequence[Aval], components: Sequence[jax.Array]) -> list[jax.Array]:
    """The inverse of `split_components`."""
    remaining = iter(components)

    def join(aval: jax.core.ShapedArray) -> jax.Array:
        if _is_key(aval):
            return jax.random.wrap_key_data(next(remaining), dtype=aval.dtype)
        if count_components(aval) == 0:
            return np.zeros(aval.shape, aval.dtype)  # type: ignore[return-value]
        return next(remaining) if count_components(aval) == 1 else lax.complex(next(remaining), next(remaining))

    return [join(get_array_type(aval)) for aval in avals]


def legalize_signature(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` as a function from the components of its inputs to those of its outputs."""
    if all(count_components(aval) == 1 and not _is_key(aval) for aval in (*jaxpr.in_avals, *jaxpr.out_avals)):
        return jaxpr
    run = lambda *components: split_components(*jaxprs.run(jaxpr, *join_components(jaxpr.in_avals, components)))
    return jaxprs.trace_closed(run, jaxprs.trace_closed(split_components, jaxpr.in_avals).out_avals)
