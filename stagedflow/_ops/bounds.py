"""The bounds of a `fori_loop`, and selection of a counter dtype in which they do not overflow."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from stagedflow._compat.avals import convert_dtype, is_concrete, is_symbolic, typeof
from stagedflow._compat.jaxprs import Size
from stagedflow._ops.arguments import get_scalar_kind, parse_static_int
from stagedflow._staging.literals import is_representable
from stagedflow._staging.names import describe_value


def parse_bound(name: str, value: ArrayLike) -> int | Array:
    """Return a Python integer if the bound is concrete, else an integer array."""
    if type(value) is int:
        return value
    if is_symbolic(cast(Size, value)):
        return jnp.asarray(value)
    kind = get_scalar_kind(value)
    if kind in ("i", "u", "f", "b") and is_concrete(value):
        return parse_static_int("fori_loop", name, value, minimum=None)
    if kind not in ("i", "u"):
        hint = " Convert it with `.astype(int)`." if kind else ""
        raise TypeError(f"fori_loop: {name} must be an integer scalar, but it is {describe_value(value)}.{hint}")
    return cast(Array, value)


def has_traced_float(lower: ArrayLike, upper: ArrayLike) -> bool:
    return any([type(x) is not int and get_scalar_kind(x) == "f" and not is_concrete(x) for x in (lower, upper)])


def count_float_steps(lower: ArrayLike, upper: ArrayLike, step: ArrayLike) -> Array:
    """Return the number of values `lower + i * step` before `upper`, or 0 if a bound is NaN."""
    for name, value in (("lower", lower), ("upper", upper), ("step", step)):
        if get_scalar_kind(value) not in ("i", "u", "f"):
            raise TypeError(f"fori_loop: {name} must be a real scalar, but it is {describe_value(value)}.")
    if is_concrete(step) and step == 0:
        raise ValueError("fori_loop: step must not be zero.")
    lower, upper, step = (jnp.asarray(x, float) for x in (lower, upper, step))
    steps = jnp.ceil((upper - lower) / step)
    # The conversion saturates, so an infinite bound gives the maximum trip count.
    return convert_dtype(jnp.where((steps > 0) & (step != 0), steps, 0), _get_widest_dtypes()[0], weak=True)


def require_equal_types(lower: ArrayLike, upper: ArrayLike) -> None:
    types = [typeof(x) for x in (lower, upper) if type(x) is not int]
    if len({aval.dtype for aval in types if not aval.weak_type}) > 1:
        raise TypeError(
            f"fori_loop: the lower and upper arguments to fori_loop must have equal types, but they are "
            f"{types[0].dtype} and {types[1].dtype}. Convert one to the type that the counter should have."
        )


def get_initial_index(indices: range) -> ArrayLike:
    """Return the counter's initial value, in a dtype that can represent all of `indices`."""
    endpoints = [indices[0], indices[-1]] if indices else [0]
    signed, unsigned = _get_widest_dtypes()
    if all(is_representable(endpoint, signed) for endpoint in endpoints):
        return endpoints[0]
    if all(is_representable(endpoint, unsigned) for endpoint in endpoints):
        return np.array(endpoints[0], unsigned)
    raise _make_overflow_error(*endpoints)


def promote_bounds(lower: ArrayLike, upper: ArrayLike) -> list[Array]:
    """Convert both bounds, at least one of which is traced, to the narrowest dtype that can represent them."""
    first = lower if isinstance(lower, Array | np.generic | np.ndarray) else 0
    lower, upper = parse_bound("lower", lower), parse_bound("upper", upper)
    static_bounds = [x for x in (lower, upper) if type(x) is int]
    traced_types = [typeof(x) for x in (lower, upper) if type(x) is not int]
    for dtype in (*(aval.dtype for aval in traced_types), np.dtype(np.int32), *_get_widest_dtypes()):
        if all(is_representable(x, dtype) for x in static_bounds) and all(
            np.can_cast(aval.dtype, dtype) for aval in traced_types
        ):
            # lax's counter is weak if `lower` is. A widened counter is weak too, so that it promotes nothing.
            weak = (typeof(first).weak_type or typeof(first).dtype != dtype) and dtype == _get_widest_dtypes()[0]
            return [convert_dtype(np.array(x, dtype) if type(x) is int else x, dtype, weak) for x in (lower, upper)]
    raise _make_overflow_error(*(x if type(x) is int else describe_value(x) for x in (lower, upper)))


def count_steps(lower: Array, upper: Array, step: Array) -> Array:
    """Return `len(range(lower, upper, step))` for arrays, or 0 if `step` is 0. No intermediate value overflows."""
    to_unsigned = lambda x: lax.convert_element_type(x, _get_widest_dtypes()[1])
    is_ascending = step > 0
    low, high = jnp.where(is_ascending, lower, upper), jnp.where(is_ascending, upper, lower)
    stride = jnp.where(is_ascending, to_unsigned(step), -to_unsigned(step))
    steps = (to_unsigned(high) - to_unsigned(low) - 1) // jnp.maximum(stride, 1) + 1
    return jnp.where((low < high) & (step != 0), steps, 0)


def _get_widest_dtypes() -> tuple[np.dtype, np.dtype]:
    return jax.dtypes.canonicalize_dtype(np.int64), jax.dtypes.canonicalize_dtype(np.uint64)


def _make_overflow_error(*bounds: object) -> OverflowError:
    return OverflowError(
        f"fori_loop: no integer type holds the bounds {' and '.join(map(str, bounds))}. "
        "Shift or convert them, or enable 64-bit types with `jax_enable_x64`."
    )
