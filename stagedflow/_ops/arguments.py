"""Validation of the scalar and keyword arguments of the operations."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import concrete_or_error

from stagedflow._compat.avals import ShapedArray, is_symbolic, typeof
from stagedflow._compat.jaxprs import Size
from stagedflow._ir.counters import needs_int64
from stagedflow._ir.options import DEFAULTS, Options
from stagedflow._passes import progress_bar
from stagedflow._staging.arrays import is_array
from stagedflow._staging.names import describe_value


def get_scalar_kind(value: object) -> str | None:
    """Return NumPy's kind code (b, i, u, f or c) if `value` is a scalar, else None."""
    if type(value) is int:  # it may overflow JAX's integer types
        return "i"
    if not is_array(value) or not isinstance(aval := typeof(value), ShapedArray) or aval.shape:
        return None
    if isinstance(aval.dtype, np.dtype) and aval.dtype.kind != "V":
        return aval.dtype.kind
    kinds = {"f": jnp.floating, "i": jnp.signedinteger, "u": jnp.unsignedinteger}
    return next((code for code, kind in kinds.items() if jax.dtypes.issubdtype(aval.dtype, kind)), None)


def parse_static_int(operation: str, name: str, value: object, minimum: int | None = 0, hint: str = "") -> Size:
    """Convert `value` to a Python integer at trace time. A symbolic dimension is returned unchanged."""
    if type(value) is int:
        count = value
    elif is_symbolic(cast(Size, value)):
        return value
    else:
        context = f"The `{name}` argument to `{operation}` expects a concrete `int`. {hint}"
        kind = get_scalar_kind(scalar := concrete_or_error(None, value, context))
        if kind not in ("b", "i", "u", "f") or (kind == "f" and not float(scalar).is_integer()):
            actual = scalar if kind else describe_value(scalar)
            raise TypeError(f"{operation}: {name} must be a whole number, but it is {actual}.")
        count = int(scalar)
    if minimum is not None and count < minimum:
        raise ValueError(f"{operation}: `{name}` must be at least {minimum}, but it is {count}.")
    return count


def parse_unroll(operation: str, unroll: int | None, minimum: int = 0) -> int:
    """Return the number of steps per iteration, where 0 means full unrolling."""
    if unroll is None or isinstance(unroll, bool | np.bool_):
        return 0 if unroll else 1
    return parse_static_int(operation, "unroll", unroll, minimum)


def parse_loop_options(operation: str, checkpoints: int | None, progress: bool | str) -> Options:
    """Validate the keyword arguments that all loops share, and pack them for `call_expansion`."""
    if checkpoints is None and progress is False:
        return DEFAULTS
    if not isinstance(progress, bool | np.bool_ | str | None):
        raise TypeError(f"{operation}: progress must be True, False or a label, but it is {describe_value(progress)}.")
    label = progress if isinstance(progress, str) else operation if progress else None
    if label is not None:
        progress_bar.import_tqdm()  # report a missing tqdm here instead of inside the loop
    if isinstance(checkpoints, bool | np.bool_):  # as a count of 1, True would make the gradient quadratic
        raise TypeError(f"{operation}: checkpoints must be a number of carries, or None, but it is {checkpoints}.")
    checkpoint_count = (
        None if checkpoints is None else parse_static_int(operation, "checkpoints", checkpoints, minimum=1)
    )
    return Options(checkpoints=checkpoint_count, progress=label)


def set_trip_count(options: Options, length: Size) -> Options:
    """Return `options` for a loop that runs exactly `length` steps."""
    if options.checkpoints is not None and needs_int64(length):
        raise OverflowError(f"`checkpoints` needs a trip count below 2**31, but it is {length}. Nest two loops.")
    is_static = options is not DEFAULTS and isinstance(length, int)
    return options._replace(max_steps=length, is_counted=True) if is_static else options


def set_max_steps(options: Options, operation: str, name: str, limit: Size, hint: str) -> Options:
    """Return `options` for a loop that runs at most `limit` steps."""
    if needs_int64(limit) and not jax.enable_x64.value:
        raise OverflowError(
            f"{operation}: {name} must be below 2**31 without `jax_enable_x64`, but it is {limit}. {hint}"
        )
    return options._replace(max_steps=limit)
