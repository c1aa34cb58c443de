"""Operations whose every bit docs/numerics.md specifies, each in JAX and in NumPy.

Each takes four vectors of one float type and a literal of that type, and returns such a vector.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Operation:
    """`reference(check, ...)` passes each intermediate value through `check`, which looks for subnormals."""

    traced: Callable
    reference: Callable
    weight: int = 1


def _create_operation(function, weight=1):
    """`function(xp, check, a, b, c, d, literal)` is written for either array module `xp`."""
    return Operation(functools.partial(function, jnp, lambda x: x), functools.partial(function, np), weight)


def _divide_by_literal(check, a, b, c, d, literal):
    return a / literal if a.dtype.itemsize == 2 else a * (1 / literal)


def _maximum(a, b):
    """NumPy leaves the maximum of 0.0 and -0.0 to the processor."""
    return np.where((a == 0) & (b == 0), a + b, np.maximum(a, b))


def _round_trip(dtype, xp, check, a, *_):
    """XLA converts float64 to a 16-bit float through float32, and NumPy does not."""
    return check(check(a.astype(np.float32)).astype(dtype)).astype(np.float32).astype(a.dtype)


def _sum_products(xp, check, a, b, c, *_):
    """Two terms have only one order. Adding 0.0 hides the sign of a zero sum, which is unspecified."""
    return c * check(check(a * b)[:2].sum(dtype=a.dtype) + a.dtype.type(0))


def _get_scatter_indices(a):
    return np.array([1, len(a) - 1, 1])


def _add_scattered(a, b, *_):
    return a + jnp.zeros_like(a).at[_get_scatter_indices(a)].add(b[:3]) + a.dtype.type(0)


def _add_scattered_in_numpy(check, a, b, *_):
    sums = np.zeros_like(a)
    np.add.at(sums, _get_scatter_indices(a), b[:3])
    return a + check(sums) + a.dtype.type(0)


def _widen(x):
    return x.astype(np.float32) if x.dtype.itemsize == 2 else x


def _multiply_complex(*operands):
    a, b, c, d = map(_widen, operands[:4])
    product = lax.complex(a, b) * lax.complex(c, d)
    return (product.real + product.imag).astype(operands[0].dtype)


def _multiply_complex_in_numpy(check, *operands):
    """NumPy's own complex multiplication uses FMA on some processors."""
    a, b, c, d = map(_widen, operands[:4])
    real, imaginary = check(check(a * c) - check(b * d)), check(check(a * d) + check(b * c))
    return check(real + imaginary).astype(operands[0].dtype)


OPERATIONS = {
    "add": _create_operation(lambda xp, check, a, b, *_: a + b, 8),
    "subtract": _create_operation(lambda xp, check, a, b, *_: a - b, 8),
    "multiply": _create_operation(lambda xp, check, a, b, *_: a * b, 10),
    "divide": _create_operation(lambda xp, check, a, b, *_: a / b, 2),
    "negate": _create_operation(lambda xp, check, a, *_: -a),
    "square root": _create_operation(lambda xp, check, a, *_: xp.sqrt(abs(a))),
    "remainder": _create_operation(lambda xp, check, a, b, *_: xp.fmod(a, b)),
    "fractional part": _create_operation(lambda xp, check, a, *_: a - xp.floor(a)),
    "distance to an integer": _create_operation(lambda xp, check, a, *_: xp.rint(a) - a),
    "add a literal": _create_operation(lambda xp, check, a, b, c, d, literal: a + literal, 2),
    "multiply by a literal": _create_operation(lambda xp, check, a, b, c, d, literal: a * literal, 3),
    "divide a literal": _create_operation(lambda xp, check, a, b, c, d, literal: literal / a),
    "divide by a literal": Operation(lambda a, b, c, d, literal: a / literal, _divide_by_literal, 2),
    "divide by a barrier": Operation(
        lambda a, b, c, d, literal: a / lax.optimization_barrier(literal),
        lambda check, a, b, c, d, literal: a / literal,
    ),
    "divide two literals": Operation(
        lambda a, b, c, d, literal: a * lax.div(literal.dtype.type(41), literal),
        lambda check, a, b, c, d, literal: a * (literal.dtype.type(41) / literal),
    ),
    "divide by a scalar": _create_operation(lambda xp, check, a, b, *_: a / b[0]),
    "barrier": Operation(lambda a, *_: lax.optimization_barrier(a), lambda check, a, *_: a),
    "maximum": Operation(lambda a, b, *_: lax.max(a, b), lambda check, a, b, *_: _maximum(a, b)),
    "subtract the minimum": Operation(
        lambda a, b, *_: a - lax.min(a, b), lambda check, a, b, *_: a - -_maximum(-a, -b)
    ),
    "select if less": _create_operation(lambda xp, check, a, b, c, d, _: xp.where(a < b, c, d), 2),
    "select if recovered": _create_operation(
        lambda xp, check, a, b, c, d, _: xp.where(check(check(a + b) - b) == a, c, d), 2
    ),
    "branch": Operation(
        lambda a, b, c, d, _: lax.cond(a[0] <= b[0], lambda: a + c, lambda: d * b - a),
        lambda check, a, b, c, d, _: a + c if a[0] <= b[0] else check(d * b) - a,
    ),
    "add the reverse": _create_operation(lambda xp, check, a, *_: a + a[::-1]),
    "stencil": _create_operation(lambda xp, check, a, b, c, *_: check(xp.roll(a, 1) * b) + check(xp.roll(a, -1) * c)),
    "sum of products": _create_operation(_sum_products, 2),
    "add a scatter": Operation(_add_scattered, _add_scattered_in_numpy, 2),
    "complex multiply": Operation(_multiply_complex, _multiply_complex_in_numpy),
    **{
        f"through {x.dtype}": _create_operation(functools.partial(_round_trip, x.dtype))
        for x in (jnp.bfloat16, jnp.float16)
    },
}
