"""Arithmetic on traced scalars in which each operator is one lax primitive.

JAX's own operators go through `jax.numpy`, which is several times slower to trace and promotes types. Here a Python
number takes the dtype of the other operand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike, DTypeLike

Result = TypeVar("Result")
# Takes JAX scalars, and returns one or a tuple of them.
ScalarFunction = Callable[..., object]

# Some supported JAX versions have no FMA primitive.
fma_p = Primitive("stagedflow_fma")
fma_p.def_abstract_eval(lambda a, b, c: a.update(weak_type=False))


def apply_lax(function: Callable[..., jax.Array], *operands: Scalar | float) -> Scalar:
    """Call a lax function on operands of one dtype."""
    dtype = next(x.dtype for x in operands if isinstance(x, Scalar))
    return Scalar(function(*(_unwrap(x, dtype) for x in operands)))


def _unwrap(x: Scalar | float, dtype: np.dtype) -> ArrayLike:
    return x.array if isinstance(x, Scalar) else dtype.type(x)


def _make_operator(function: Callable[..., jax.Array]) -> Callable[[Scalar, Scalar | float], Scalar]:
    return lambda a, b: apply_lax(function, a, b)


def _make_reflected_operator(function: Callable[..., jax.Array]) -> Callable[[Scalar, float], Scalar]:
    return lambda a, b: apply_lax(function, b, a)


@jax.tree_util.register_pytree_node_class
class Scalar:
    """A traced number or boolean."""

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def tree_flatten(self) -> tuple[tuple[jax.Array], None]:
        return (self.array,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[jax.Array]) -> Scalar:
        return cls(*children)

    __add__, __radd__ = _make_operator(lax.add), _make_reflected_operator(lax.add)
    __sub__, __rsub__ = _make_operator(lax.sub), _make_reflected_operator(lax.sub)
    __mul__, __rmul__ = _make_operator(lax.mul), _make_reflected_operator(lax.mul)
    __truediv__, __rtruediv__ = _make_operator(lax.div), _make_reflected_operator(lax.div)
    __and__, __or__, __xor__ = (
        _make_operator(lax.bitwise_and),
        _make_operator(lax.bitwise_or),
        _make_operator(lax.bitwise_xor),
    )
    __lt__, __le__, __gt__, __ge__ = (
        _make_operator(lax.lt),
        _make_operator(lax.le),
        _make_operator(lax.gt),
        _make_operator(lax.ge),
    )
    __eq__, __ne__ = _make_operator(lax.eq), _make_operator(lax.ne)  # type: ignore[assignment]
    __lshift__ = _make_operator(lax.shift_left)
    # A logical shift, also for signed integers.
    __rshift__ = _make_operator(lax.shift_right_logical)

    def __neg__(self) -> Scalar:
        return apply_lax(lax.neg, self)

    def __abs__(self) -> Scalar:
        return apply_lax(lax.abs, self)

    def __invert__(self) -> Scalar:
        return apply_lax(lax.bitwise_not, self)

    def __bool__(self) -> bool:
        raise TypeError("a traced scalar has no truth value")

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def width(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def info(self) -> np.finfo:
        return np.finfo(self.dtype)

    def astype(self, dtype: DTypeLike) -> Scalar:
        return Scalar(lax.convert_element_type(self.array, dtype))

    def to_bits(self) -> Scalar:
        """Bitcast this float to a signed integer."""
        return Scalar(lax.bitcast_convert_type(self.array, np.dtype(f"int{self.width}")))

    def from_bits(self) -> Scalar:
        """Bitcast this integer to a float."""
        return Scalar(lax.bitcast_convert_type(self.array, np.dtype(f"float{self.width}")))


def wrap_for_arrays(function: Callable[..., object]) -> ScalarFunction:
    """Wrap a function of `Scalar`s so that it takes and returns JAX scalars."""

    @functools.wraps(function)
    def wrapped(*arrays: jax.Array) -> object:
        results = function(*map(Scalar, arrays))
        return jax.tree.map(lambda x: x.array, results, is_leaf=lambda x: isinstance(x, Scalar))

    return wrapped


def fma(a: Scalar | float, b: Scalar | float, c: Scalar | float) -> Scalar:
    """`a * b + c`, rounded once."""
    return apply_lax(fma_p.bind, a, b, c)


def where(condition: Scalar, a: Scalar | float, b: Scalar | float) -> Scalar:
    return apply_lax(functools.partial(lax.select, condition.array), a, b)


def branch_if_unlikely(
    condition: Scalar, slow_path: Callable[..., Result], *operands: Scalar, default: Result
) -> Result:
    """Return `slow_path(*operands, default)` if `condition`, else `default`. Runs only if a lane needs it."""
    return lax.cond(condition.array, slow_path, lambda *all_operands: all_operands[-1], *operands, default)


def make_constant(value: float, like: Scalar) -> Scalar:
    return Scalar(lax.full((), value, like.dtype))


def clamp_above(x: Scalar, limit: Scalar | float) -> Scalar:
    """Propagates a NaN in `x`. This is one instruction on x86, whereas `lax.min` is several."""
    return where(x > limit, limit, x)


def clamp_below(x: Scalar, limit: Scalar | float) -> Scalar:
    return where(x < limit, limit, x)
