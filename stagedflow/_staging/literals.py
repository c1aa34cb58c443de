"""Promotion of weakly typed Python literals, with range checks."""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import ShapedArray, Tracer, cast_to_varying, convert_dtype, get_varying_axes, typeof
from stagedflow._compat.jaxprs import Atom, Aval, Jaxpr, Literal, Value

# A weakly typed value, its target dtype and its description. A cached program repeats the check on every call.
Narrowing = tuple[Tracer, np.dtype, str]

_deferred_checks: contextvars.ContextVar[list[Narrowing] | None] = contextvars.ContextVar("unchecked", default=None)


@contextlib.contextmanager
def collect_narrowings() -> Iterator[list[Narrowing]]:
    """Collect the range checks that are deferred because their value is a tracer."""
    narrowings: list[Narrowing] = []
    token = _deferred_checks.set(narrowings)
    try:
        yield narrowings
    finally:
        _deferred_checks.reset(token)


def require_representable(value: Value, dtype: np.dtype, description: str) -> None:
    if isinstance(value, Tracer):
        if (deferred := _deferred_checks.get()) is not None:
            deferred.append((value, dtype, description))
    elif not is_representable(value, dtype):
        raise TypeError(
            f"{description} is {np.asarray(value)}, which does not fit the target dtype, {np.dtype(dtype).name}. "
            "Use a value in range, or convert both sides to a wider type."
        )


def is_representable(value: Value, dtype: np.dtype) -> bool:
    """Return whether converting `value` to `dtype` can round it but cannot overflow."""
    array = np.asarray(value)
    if jnp.issubdtype(dtype, np.integer):
        limits = jnp.iinfo(dtype)
        return array.size == 0 or (limits.min <= int(array.min()) and int(array.max()) <= limits.max)
    with np.errstate(over="ignore"):
        return bool((np.isfinite(array.astype(dtype)) == np.isfinite(array)).all())


def can_overflow(source: np.dtype, target: np.dtype) -> bool:
    return not (np.can_cast(source, target) or (source.kind == "i" and target == np.float32))


def find_promotion_target(avals: Sequence[Aval]) -> ShapedArray | None:
    """Return the member of `avals` to whose dtype all the others promote as weak types, or None."""
    types = [aval for aval in avals if isinstance(aval, ShapedArray) and jnp.issubdtype(aval.dtype, np.number)]
    if len(types) < len(avals):
        return None
    get_rank = lambda aval: sum(jnp.issubdtype(aval.dtype, kind) for kind in (np.inexact, np.complexfloating))
    strong = [aval for aval in types if not aval.weak_type]
    target = max(strong or types, key=lambda aval: (get_rank(aval), aval.dtype.itemsize))
    promotes = lambda aval: aval.dtype == target.dtype or (aval.weak_type and get_rank(aval) <= get_rank(target))
    return target if all(map(promotes, types)) else None


def promotes_to(aval: Aval, target: Aval) -> bool:
    return find_promotion_target([aval, target]) is target


def convert_value(value: jax.typing.ArrayLike, dtype: np.dtype, weak: bool, axes: frozenset[Hashable]) -> jax.Array:
    """Convert `value` to `dtype`, and mark it as varying over the `shard_map` axes `axes`."""
    aval = typeof(value)
    if aval.dtype != dtype or aval.weak_type != weak:
        with jax.numpy_dtype_promotion("standard"):
            value = convert_dtype(value, dtype, weak)
    return cast_to_varying(value, tuple(axes - get_varying_axes(aval)))


def convert_outputs(
    jaxpr: Jaxpr, inputs: Sequence[Value], targets: Sequence[Aval], describe_output: Callable[[int], str]
) -> Jaxpr:
    """Convert the leading outputs to the dtypes and varying axes of `targets`, where that preserves their values.

    `inputs` are the values of the leading inputs of `jaxpr`. `describe_output(i)` names output `i` in an error.
    """
    outvars, eqns = list(jaxpr.outvars), list(jaxpr.eqns)
    input_values: dict[Atom, Value] = {}
    for i, (atom, target) in enumerate(zip(jaxpr.outvars[: len(targets)], targets, strict=True)):
        aval = atom.aval
        if aval is target or not (isinstance(aval, ShapedArray) and isinstance(target, ShapedArray)):
            continue
        dtype, weak = aval.dtype, aval.weak_type
        if dtype != target.dtype and promotes_to(aval, target):
            input_values = input_values or dict(zip(jaxpr.invars[: len(inputs)], inputs, strict=True))
            value = atom.val if type(atom) is Literal else input_values.get(atom)
            if value is not None and can_overflow(dtype, target.dtype):
                require_representable(value, target.dtype, describe_output(i))
            can_wrap = jnp.issubdtype(target.dtype, np.integer) and not np.can_cast(dtype, target.dtype)
            if value is not None or not can_wrap:
                dtype, weak = target.dtype, target.weak_type
        if dtype != aval.dtype or get_varying_axes(target) - get_varying_axes(aval):
            cast = lambda x: [convert_value(x, dtype, weak, get_varying_axes(target))]
            new_eqns, (outvars[i],) = jaxprs.trace_equations(cast, [atom])
            eqns += new_eqns
    unchanged = all(new is old for new, old in zip(outvars, jaxpr.outvars, strict=True))
    return jaxpr if unchanged else jaxprs.replace_fields(jaxpr, outvars=outvars, eqns=eqns)
